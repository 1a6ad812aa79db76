"""Pins the public names and signatures. After a deliberate change, rewrite the snapshot with:

python -m tests.test_public_api
"""

import functools
import inspect
import re
from pathlib import Path

from flax import nnx

import jaxtrain
import jaxtrain.testing

SNAPSHOT = Path(__file__).with_name("public_api.txt")
DOCS = Path(__file__).parent.parent / "docs"

# These have no underscore, since other modules of the package call them, but users should not.
INTERNAL = {
    "Tokenizer": {
        *("files", "fingerprint", "prefix", "template", "encode_with_offsets"),
        *("eot_text", "marks_start", "spaced_stops", "stop_texts"),
    },
    "TransformerConfig": {"check_tensor_axis"},
    "ModelSource": {
        *("architecture", "as_origin", "base", "config_keys", "family", "files", "generation"),
        *("stored_origin", "unused_settings", "unused_towers", "wide_layers", "with_weights"),
    },
    "PreparedData": {"questions"},
    "Record": {"sides", "stored"},
    "TextSampler": {"answers", "is_exact"},
    "CallbackHandler": {"fire_despite_errors"},
    "ModelCheckpoint": {"kept_steps", "note_save"},
    **{f"{kind}Sampler": {"draw", "locate"} for kind in ("Balanced", "Random", "RoundRobin")},
}


def signature(function):
    """Without annotations, whose spelling differs between versions of Python and JAX."""

    def plain(parameter):
        default = parameter.default
        if inspect.isfunction(default):
            default = f"<{default.__name__}>"
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([plain(p) for p in parameters if p.name != "self"]))
    return re.sub(r"'(<\w+>)'", r"\1", text)


def describe(name, value):
    if not inspect.isclass(value):
        return [f"{name}{signature(value)}"]
    if value in (jaxtrain.Config, jaxtrain.Settings):  # docs/reference/config.md pins the keys.
        return [f"class {name}"]
    ancestors = value.__mro__[1:]
    base = next(c for c in ancestors if c.__module__ == "builtins" or c.__name__ in PUBLIC)
    lines = [f"class {name}" + ("" if base is object else f"({base.__name__})")]
    if issubclass(value, nnx.Module):  # Flax's own members differ between its versions.
        lines.append(f"    __init__{signature(value.__init__)}")
        base = nnx.Module
    elif issubclass(value, tuple) or inspect.isfunction(value.__init__):
        lines.append(f"    __init__{signature(value)}")
    members = {member for member in dir(value) if not member.startswith("_")}
    if issubclass(value, jaxtrain.Callback):  # Only its own: the rest is how it is implemented.
        members = (members & set(vars(value))) - set(dir(ancestors[0]))
    for member in sorted(members - set(dir(base)) - INTERNAL.get(value.__name__, set())):
        if isinstance(found := getattr(value, member), property | functools.cached_property):
            lines.append(f"    {member}")
        elif inspect.isroutine(found):
            lines.append(f"    {member}{signature(found)}")
    return lines


PUBLIC = {name: getattr(jaxtrain, name) for name in jaxtrain.__all__} | {
    f"testing.{name}": getattr(jaxtrain.testing, name) for name in jaxtrain.testing.__all__
}


def current():
    return "".join(f"{line}\n" for item in PUBLIC.items() for line in describe(*item))


def test_the_api_is_the_snapshot():
    assert current().splitlines() == SNAPSHOT.read_text().splitlines(), __doc__


def test_the_manual_names_all_of_it():
    page = (DOCS / "reference/api.md").read_text(encoding="utf-8")
    assert [name for name in PUBLIC if not re.search(rf"`{name}\b", page)] == []


def test_the_manual_and_the_examples_import_nothing_else():
    root = DOCS.parent
    for file in [root / "README.md", *DOCS.rglob("*.md"), *root.glob("examples/*.py")]:
        modules = re.findall(r"(?m)^\s*(?:from|import) jaxtrain\.(\w+)", file.read_text("utf-8"))
        assert set(modules) <= {"testing"}, file


if __name__ == "__main__":
    SNAPSHOT.write_text(current())
