"""Generated rows, and Delta log entries that `deltalake` does not write."""

import json
import struct
import uuid
import zlib
from base64 import b85encode

import numpy as np
import pandas as pd

_BASE85_TO_Z85 = bytes.maketrans(
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
)
_DELETION_VECTOR_MAGIC = 1681511377
_ROARING_COOKIE = 12346


def generate_rows(row_count=600, day_count=12):
    """Return rows in the order of `day`, which is not the last column."""
    rng = np.random.default_rng(0)
    day_offsets = np.arange(row_count) * day_count // row_count
    rows = pd.DataFrame(
        {
            "id": np.arange(row_count),
            "day": (pd.Timestamp("2024-01-25") + pd.to_timedelta(day_offsets, "D")).date,
            "x": rng.normal(size=row_count),
            "city": rng.choice(["Oslo", "Lima", "Pune"], row_count),
        }
    )
    return rows.assign(y=rows.x + day_offsets + (rows.city == "Lima"))


def read_actions(root, action_type):
    """Return all actions of one type, such as "add", from the log of the table at `root`."""
    lines = [line for path in sorted(root.glob("_delta_log/*.json")) for line in path.read_text().splitlines()]
    return [action[action_type] for action in map(json.loads, lines) if action_type in action]


def append_commit(root, *actions):
    """Write `actions` to the log as the next version of the table at `root`."""
    version = len(list(root.glob("_delta_log/*.json")))
    (root / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def add_deletion_vector(root, add_action, row_indices):
    """Delete rows of one file as Spark does: with a Roaring bitmap in a separate file."""
    row_count = len(row_indices)
    roaring = struct.pack(f"<IIHHI{row_count}H", _ROARING_COOKIE, 1, 0, row_count - 1, 16, *row_indices)
    bitmap = struct.pack("<IQI", _DELETION_VECTOR_MAGIC, 1, 0) + roaring
    file_id = uuid.uuid5(uuid.NAMESPACE_URL, add_action["path"])
    content = struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (root / f"deletion_vector_{file_id}.bin").write_bytes(content)
    descriptor = {
        "storageType": "u",
        "pathOrInlineDv": b85encode(file_id.bytes).translate(_BASE85_TO_Z85).decode(),
        "offset": 1,
        "sizeInBytes": len(bitmap),
        "cardinality": row_count,
    }
    remove_action = {"path": add_action["path"], "dataChange": True, "deletionTimestamp": 1}
    append_commit(root, {"remove": remove_action}, {"add": add_action | {"deletionVector": descriptor}})
