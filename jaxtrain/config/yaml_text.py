"""YAML 1.2 in and out, within limits that no real config comes near."""

import codecs
import io
import warnings
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor

from jaxtrain.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000
_MAX_DIGITS = 100

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class _Constructor(SafeConstructor):
    """Leaves dates as text: `run_dir: 2025-01-31` is a name."""

    def construct_yaml_int(self, node: Any) -> Any:
        # Python cannot print a number of thousands of digits, not even in an error.
        if len(node.value) > _MAX_DIGITS:
            raise ValueError(f"a number has more than {_MAX_DIGITS} digits")
        return super().construct_yaml_int(node)


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.construct_yaml_int)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def read_file(path: Path) -> Any:
    """The value in a YAML file, which may be UTF-8, or UTF-16 or UTF-32 with a byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"The config {path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MB, too large to be a config.")
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path} line {line} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise ConfigError(f"The config {path} is empty. For the defaults, leave --config out.")
    return parse(text, str(path))


def parse(text: str, source: str) -> Any:
    """The value that `text` spells. `source` names it in errors."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        with warnings.catch_warnings(action="ignore"):
            _check_size(text, source)
            return yaml.load(text)
    except ConfigError:
        raise
    except Exception as error:  # Odd tags and escapes raise all kinds besides YAMLError.
        mark = getattr(error, "problem_mark", None)
        where = f"{source} line {mark.line + 1}" if mark else source
        problem = " ".join(str(getattr(error, "problem", None) or error).split())[:300]
        if "'\\t'" in problem:
            problem += " (indent with spaces, not tabs)"
        elif "\xa0" in text:
            line = text.count("\n", 0, text.index("\xa0")) + 1
            problem += f" (line {line} has a no-break space: use a plain one)"
        raise ConfigError(f"{where} is not valid YAML: {problem}") from None


def _check_size(text: str, source: str) -> None:
    """Counts values and depth as they would be with every alias written out."""
    anchors: dict[str, tuple[int, int]] = {}
    open_nodes: list[tuple[str | None, int]] = []
    depths, values = [0], 0
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            open_nodes.append((event.anchor, values))
            depths.append(0)
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            (anchor, before), depth = open_nodes.pop(), depths.pop() + 1
            anchors[anchor or ""] = (values - before, depth)
            depths[-1] = max(depths[-1], depth)
        elif isinstance(event, events.AliasEvent):
            is_cycle = any(anchor == event.anchor for anchor, _ in open_nodes)
            size, depth = anchors.get(event.anchor, (1, MAX_DEPTH if is_cycle else 0))
            values, depths[-1] = values + size, max(depths[-1], depth)
        else:
            values += 1
        if values > MAX_VALUES or len(open_nodes) + depths[-1] > MAX_DEPTH:
            raise ConfigError(
                f"{source} is past the limits of a config: {MAX_VALUES:,} values, nested "
                f"{MAX_DEPTH} deep."
            )


def dump(value: Any) -> str:
    """YAML for plain data, with keys in their given order."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(value, text)
    return text.getvalue()
