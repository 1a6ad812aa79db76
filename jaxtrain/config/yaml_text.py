"""YAML 1.2 in and out, within limits that no real config comes near."""

import io
import json
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.constructor import SafeConstructor

from jaxtrain.config.typos import advice
from jaxtrain.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000
_MAX_DIGITS = 100
_TAG = "tag:yaml.org,2002:"

_IsText = Callable[[Sequence[Any]], bool]


class _Constructor(SafeConstructor):
    """Leaves dates as text: `run_dir: 2025-01-31` is a name."""

    def construct_yaml_int(self, node: Any) -> Any:
        # Python cannot print a number of thousands of digits, not even in an error.
        if len(node.value) > _MAX_DIGITS:
            raise ValueError(f"a number has more than {_MAX_DIGITS} digits")
        return super().construct_yaml_int(node)


_Constructor.add_constructor(f"{_TAG}int", _Constructor.construct_yaml_int)
_Constructor.add_constructor(f"{_TAG}timestamp", SafeConstructor.construct_yaml_str)


def read_file(path: Path, is_text: _IsText) -> Any:
    """The value in a YAML file, which may be UTF-8, UTF-16 or UTF-32."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"The config {path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MB, too large to be a config.")
    try:
        text = data.decode(json.detect_encoding(data))  # YAML allows the encodings that JSON does.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path} line {line} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise ConfigError(f"The config {path} is empty. For the defaults, leave --config out.")
    return parse(text, str(path), is_text)


def parse(text: str, source: str, is_text: _IsText, under: Sequence[str] = ()) -> Any:
    """The value that `text` spells.

    Args:
        source: Names the text in errors.
        is_text: Whether numbers under a path of keys stay text, as they are spelled.
        under: The keys that the value will lie under. They count towards its depth.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        with warnings.catch_warnings(action="ignore"):
            _check_size(text, source, len(under))
            if (root := yaml.compose(text)) is None:
                return None
            _keep_spelling(root, under, is_text)
            return yaml.constructor.construct_document(root)
    except ConfigError:
        raise
    except Exception as error:  # Odd tags and escapes raise all kinds besides YAMLError.
        raise _invalid(error, text, source) from None


def _invalid(error: Exception, text: str, source: str) -> ConfigError:
    problem, slip = str(getattr(error, "problem", None) or error), ""
    if problem.startswith("but "):
        problem = f"{getattr(error, 'context', '')} {problem}"
    if mark := getattr(error, "problem_mark", None):
        lines = re.split(r"\r\n?|\n", text)[max(mark.line - 1, 0) : mark.line + 1]
        line, slip = mark.line + 1, advice(*lines[-1:])
        if not slip and (slip := advice(*lines)):  # The parser often notices a line late.
            line -= 1
        source += f" line {line}"
    return ConfigError(f"{source} is not valid YAML: {' '.join(problem.split()):.300}.{slip}")


def _keep_spelling(node: nodes.Node, keys: Sequence[Any], is_text: _IsText) -> None:
    if isinstance(node, nodes.MappingNode):
        for key, value in node.value:
            _keep_spelling(value, [*keys, key.value], is_text)
    elif isinstance(node, nodes.SequenceNode):
        for item in node.value:
            _keep_spelling(item, keys, is_text)
    elif node.tag in (f"{_TAG}int", f"{_TAG}float") and keys and is_text(keys):
        node.tag = f"{_TAG}str"


def _check_size(text: str, source: str, above: int) -> None:
    """Counts values, characters and depth as they would be with every alias written out."""
    too_large = ConfigError(
        f"{source} is past the limits of a config: 1 MB and {MAX_VALUES:,} values, nested "
        f"{MAX_DEPTH} deep."
    )
    if len(text) > MAX_BYTES:
        raise too_large
    anchors: dict[str | None, tuple[int, int, int]] = {}
    open_nodes: list[tuple[str | None, int, int]] = []
    depths, values, chars = [0], 0, 0
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            anchors[event.anchor] = (1, 0, MAX_DEPTH)  # Until it ends, an alias of it is a cycle.
            open_nodes.append((event.anchor, values, chars))
            depths.append(0)
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            (anchor, values_before, chars_before), depth = open_nodes.pop(), depths.pop() + 1
            anchors[anchor] = (values - values_before, chars - chars_before, depth)
            depths[-1] = max(depths[-1], depth)
        elif isinstance(event, events.AliasEvent):
            count, length, depth = anchors.get(event.anchor, (1, 0, 0))
            values, chars, depths[-1] = values + count, chars + length, max(depths[-1], depth)
        elif isinstance(event, events.ScalarEvent):
            anchors[event.anchor] = (1, len(event.value), 0)
            values, chars = values + 1, chars + len(event.value)
        depth = above + len(open_nodes) + depths[-1]
        if values > MAX_VALUES or chars > MAX_BYTES or depth > MAX_DEPTH:
            raise too_large


def dump(value: Any) -> str:
    """YAML for plain data, with keys in their given order."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(value, text)
    return text.getvalue()
