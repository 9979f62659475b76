"""Reading YAML as lists, mappings and strings, with the line number of each value.

YAML's implicit typing converts `no` to False and `007` to 7. Here every scalar stays as it was written, like a
command-line argument, and the key that it belongs to decides its type. The exception is a null as the value of a key,
which becomes None.
"""

import yaml

from daskforest.core.errors import ParameterError
from daskforest.core.paths import Location

MAX_BYTES = 2**18  # of the file, both before and after its aliases are expanded
MAX_DEPTH = 10

KeyPath = tuple[str | int, ...]  # the keys and list indices that lead from the root to a value
YamlValue = str | list["YamlValue"] | dict[str, "YamlValue"] | None

_TAG_PREFIX = "tag:yaml.org,2002:"
_MERGE_TAG = _TAG_PREFIX + "merge"
_NULL_TAG = _TAG_PREFIX + "null"
_ALLOWED_TAGS = {
    _TAG_PREFIX + name for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")
}
_DEPTH_ERROR_MESSAGE = f"values are nested more than {MAX_DEPTH} deep"


class YamlDocument:
    """A parsed file. The constructor raises ParameterError if the file is invalid or exceeds a limit."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self._line_numbers: dict[KeyPath, int] = {}
        self._expanded_size = 0  # one per node, plus the length of each scalar
        root = self._parse_file()
        self.content: YamlValue = {} if root is None else self._convert_node(root, (), 0)

    def create_error(self, key_path: KeyPath, message: str) -> ParameterError:
        """Return an error of the form "job.yaml, line 6: steps.train.trees: message".

        If `key_path` is not in the file, the line is that of its nearest ancestor.
        """
        location = str(self.path)
        for length in range(len(key_path), -1, -1):
            if key_path[:length] in self._line_numbers:
                location += f", line {self._line_numbers[key_path[:length]]}"
                break
        dotted_keys = ".".join(key for key in key_path if isinstance(key, str))
        return ParameterError(": ".join(filter(None, (location, dotted_keys, message))))

    def _parse_file(self) -> yaml.Node | None:
        with self.path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise self.create_error((), f"a job file may hold at most {MAX_BYTES:,} bytes")
        try:
            return yaml.compose(content, yaml.SafeLoader)  # builds the node graph only, and constructs no objects
        except yaml.MarkedYAMLError as error:
            self._line_numbers[()] = error.problem_mark.line + 1 if error.problem_mark else 1
            reason = ", ".join(filter(None, (error.context, error.problem)))
            raise self.create_error((), f"not valid YAML: {reason}") from None
        except yaml.YAMLError as error:
            raise self.create_error((), f"not UTF-8 text: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise self.create_error((), _DEPTH_ERROR_MESSAGE) from None

    def _convert_node(self, node: yaml.Node, key_path: KeyPath, depth: int) -> YamlValue:
        """A node is converted once per alias, so the limits also stop exponential and recursive aliases."""
        self._expanded_size += 1
        if isinstance(node, yaml.ScalarNode):
            self._expanded_size += len(node.value)
        if self._expanded_size > MAX_BYTES:
            raise self.create_error(key_path[:1], f"aliases expand the file beyond {MAX_BYTES:,} bytes")
        if depth > MAX_DEPTH:
            raise self.create_error(key_path, _DEPTH_ERROR_MESSAGE)
        if node.tag not in _ALLOWED_TAGS:
            raise self.create_error(key_path, f"the YAML tag {node.tag} is not allowed; quote the value if it is text")
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, key_path, depth)
        if isinstance(node, yaml.SequenceNode):
            return self._convert_sequence(node, key_path, depth)
        return node.value

    def _convert_sequence(self, node: yaml.SequenceNode, key_path: KeyPath, depth: int) -> list[YamlValue]:
        items = []
        for index, item_node in enumerate(node.value):
            self._line_numbers[*key_path, index] = item_node.start_mark.line + 1
            items.append(self._convert_node(item_node, (*key_path, index), depth + 1))
        return items

    def _convert_mapping(self, node: yaml.MappingNode, key_path: KeyPath, depth: int) -> dict[str, YamlValue]:
        """Explicit keys override those merged with `<<`, and an earlier merged mapping overrides a later one."""
        merged_items: dict[str, YamlValue] = {}
        explicit_items: dict[str, YamlValue] = {}
        for key_node, value_node in node.value:
            if key_node.tag == _MERGE_TAG:
                source_nodes = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                for source_node in source_nodes:
                    source_items = self._convert_node(source_node, key_path, depth + 1)
                    if not isinstance(source_items, dict):
                        raise self.create_error(key_path, "<< takes a mapping")
                    merged_items = source_items | merged_items
                continue
            key = self._convert_node(key_node, key_path, depth + 1)
            if not isinstance(key, str):
                raise self.create_error(key_path, "a key must be text")
            self._line_numbers[*key_path, key] = key_node.start_mark.line + 1
            if key in explicit_items:
                raise self.create_error((*key_path, key), "this key is given twice")
            if value_node.tag == _NULL_TAG:
                explicit_items[key] = None
            else:
                explicit_items[key] = self._convert_node(value_node, (*key_path, key), depth + 1)
        return merged_items | explicit_items
