"""Parse a pickle or joblib file into inert records, without importing or calling any *global* (class or function)."""

import bz2
import io
import lzma
import math
import pickletools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from daskforest.core.errors import ResourceError, StoreError
from daskforest.core.filesystem import get_file_type, open_input
from daskforest.core.paths import LocationLike, resolve_location
from daskforest.estimators.legacy_budget import MigrationBudget
from daskforest.estimators.legacy_builders import JOBLIB_ARRAY, decode_array
from daskforest.runtime.memory import format_bytes

_MEMORY_PER_CONTENT_BYTE = 5  # the content, its arrays, and the copies that conversion and validation make
_MEMORY_PER_OPCODE_BYTES = 256  # an upper bound on the object that an opcode creates

_DECOMPRESSORS_BY_HEADER: dict[bytes, Callable[[], Any]] = {
    b"\x78": zlib.decompressobj,
    b"\x1f\x8b": partial(zlib.decompressobj, zlib.MAX_WBITS | 16),  # gzip
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ": lzma.LZMADecompressor,
    b"\x5d\x00": lzma.LZMADecompressor,
}
_PICKLE_HEADER = b"\x80"  # the PROTO opcode, with which protocols 2 and later start

_LITERAL_OPCODES = {"BININT", "BININT1", "BININT2", "INT", "LONG1", "LONG4", "BINFLOAT", "BYTEARRAY8"}
_LITERAL_OPCODES |= {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8"}
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class PickledGlobal:
    name: str  # with its module


@dataclass(eq=False, repr=False)
class PickledObject:
    """The instructions to create one object, which have not been executed."""

    name: str  # of the class or function
    arguments: Any
    is_call: bool  # `name(*arguments)`; otherwise `name.__new__(name, *arguments)`
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)  # of a subclass of dict
    elements: list[Any] = field(default_factory=list)  # of a subclass of list, or a deque


def read_content(path: LocationLike, budget_bytes: int) -> bytes:
    """Return the decompressed content of the file, which may take a fixed fraction of `budget_bytes`."""
    max_bytes = budget_bytes // _MEMORY_PER_CONTENT_BYTE
    location = resolve_location(path)
    if get_file_type(location) != "file":
        raise StoreError(f"cannot migrate {path}: no such file; expected a pickle or joblib file")
    size_error = ResourceError(
        f"cannot migrate {path}: its content is larger than {format_bytes(max_bytes)}, which is "
        f"1/{_MEMORY_PER_CONTENT_BYTE} of the available memory; raise --memory"
    )
    with open_input(location) as file:
        file.seek(0, io.SEEK_END)
        if file.tell() > max_bytes:
            raise size_error
        file.seek(0)
        content = file.read()
    header = next(filter(content.startswith, _DECOMPRESSORS_BY_HEADER), None)
    if header is not None:
        decompressor = _DECOMPRESSORS_BY_HEADER[header]()
        try:
            content = decompressor.decompress(content, max_bytes + 1)
        except (OSError, zlib.error, lzma.LZMAError) as error:
            raise StoreError(f"cannot migrate {path}: its compressed data is damaged: {error}") from error
        if len(content) > max_bytes:
            raise size_error
        if not decompressor.eof:
            raise StoreError(f"cannot migrate {path}: its compressed data is truncated")
    if not content.startswith(_PICKLE_HEADER):
        raise StoreError(
            f"cannot migrate {path}: expected a pickle of protocol 2 or later or a joblib file, "
            "uncompressed or compressed with zlib, gzip, bz2, xz or lzma"
        )
    return content


class PickleParser:
    """Executes pickle's stack operations on built-in containers and inert records. It imports and calls nothing."""

    def __init__(self, content: bytes, budget: MigrationBudget, build_dtype: Callable[[Any], Any]) -> None:
        """`build_dtype` converts a parsed dtype, which determines the length of an array in a joblib file."""
        budget.charge_bytes(2 * len(content))  # the content, and the literals that are copied from it
        self._file = io.BytesIO(content)
        self._budget = budget
        self._build_dtype = build_dtype
        self.global_names: set[str] = set()

    def parse_pickle(self) -> Any:
        """Parse one pickle from the current position, and return its root."""
        stacks: list[list[Any]] = [[]]  # each MARK opcode starts a new one
        memo: dict[Any, Any] = {}
        for opcode, argument, _ in pickletools.genops(self._file):
            self._budget.charge_bytes(_MEMORY_PER_OPCODE_BYTES)
            stack = stacks[-1]
            match opcode.name:
                case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                    pass
                case "MARK":
                    stacks.append([])
                case "MEMOIZE":
                    memo[len(memo)] = stack[-1]
                case "BINPUT" | "LONG_BINPUT":
                    memo[argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "TUPLE" | "FROZENSET" | "APPENDS" | "SETITEMS" | "ADDITEMS":
                    items = stacks.pop()
                    _execute_batch_opcode(opcode.name, items, stacks[-1])
                case _:
                    self._execute_opcode(opcode.name, argument, stack)
        return stacks[-1].pop()

    def _execute_opcode(self, opcode: str, argument: Any, stack: list[Any]) -> None:
        match opcode:
            case _ if opcode in _LITERAL_OPCODES:
                stack.append(argument)
            case _ if opcode in _CONSTANT_OPCODES:
                stack.append(_CONSTANT_OPCODES[opcode])
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_SET":
                stack.append(set())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(_pop_items(stack, int(opcode[-1]))))
            case "APPEND":
                _execute_batch_opcode("APPENDS", _pop_items(stack, 1), stack)
            case "SETITEM":
                _execute_batch_opcode("SETITEMS", _pop_items(stack, 2), stack)
            case "GLOBAL":
                stack.append(self._record_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._record_global(*_pop_items(stack, 2)))
            case "REDUCE" | "NEWOBJ":
                function, arguments = _pop_items(stack, 2)
                stack.append(PickledObject(function.name, arguments, is_call=opcode == "REDUCE"))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = self._read_joblib_array(state) if stack[-1].name == JOBLIB_ARRAY else state
            case _:
                raise ValueError(f"the opcode {opcode} is not supported")

    def _record_global(self, module: str, name: str) -> PickledGlobal:
        if module == "__builtin__":  # protocol 2 uses the names of Python 2
            module = "builtins"
            name = {"xrange": "range", "long": "int", "unicode": "str"}.get(name, name)
        self._budget.charge_bytes(len(module) + len(name))
        full_name = ".".join([module, name])
        self.global_names.add(full_name)
        return PickledGlobal(full_name)

    def _read_joblib_array(self, header: Mapping[str, Any]) -> Any:
        """Read the data that joblib writes between the opcodes. For an array of objects, it is a nested pickle."""
        dtype = self._build_dtype(header["dtype"])
        if dtype.hasobject:
            return self.parse_pickle()
        if header.get("numpy_array_alignment_bytes") is not None:
            n_padding_bytes = self._file.read(1)[0]
            self._file.read(n_padding_bytes)
        self._budget.check_available(self._budget.measure_expanded_size(header["shape"]))
        content = self._file.read(math.prod(map(int, header["shape"])) * dtype.itemsize)
        return decode_array(content, dtype, header["shape"], header["order"])


def _pop_items(stack: list[Any], n_items: int) -> list[Any]:
    return [stack.pop() for _ in range(n_items)][::-1]


def _execute_batch_opcode(opcode: str, items: list[Any], stack: list[Any]) -> None:
    match opcode:
        case "TUPLE":
            stack.append(tuple(items))
        case "FROZENSET":
            stack.append(frozenset(items))
        case "APPENDS":
            list.extend(stack[-1].elements if isinstance(stack[-1], PickledObject) else stack[-1], items)
        case "ADDITEMS":
            set.update(stack[-1], items)
        case "SETITEMS":
            mapping = stack[-1].items if isinstance(stack[-1], PickledObject) else stack[-1]
            dict.update(mapping, zip(items[::2], items[1::2], strict=True))
