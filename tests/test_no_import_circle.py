"""No module of the package imports itself by way of others, even for types or in a function."""

import ast
import graphlib
import importlib.util
import shutil
from pathlib import Path

import pytest

import jaxtrain

PACKAGE = Path(jaxtrain.__file__).parent


def imported_names(file, package):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def find_circle(folder):
    """The modules of one circle, or an empty list."""
    imports = {}
    for file in folder.rglob("*.py"):
        package = ".".join(["jaxtrain", *file.parent.relative_to(folder).parts])
        module = package if file.stem == "__init__" else f"{package}.{file.stem}"
        imports[module] = list(imported_names(file, package))

    def module_of(name):
        if name == "jaxtrain.Trainer":
            return "jaxtrain.training.trainer"
        return name if name in imports else name.rpartition(".")[0]

    graph = {module: set(map(module_of, names)) for module, names in imports.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_the_package_has_no_circle():
    assert find_circle(PACKAGE) == []


@pytest.mark.parametrize(
    "planted",
    [
        "import jaxtrain.training.trainer",
        "from jaxtrain.training import trainer",
        "from ..trainer import Trainer",
        "if TYPE_CHECKING:\n    from jaxtrain.training.trainer import Trainer",
        "def late():\n    from jaxtrain import Trainer",
    ],
)
def test_a_planted_circle_is_found(tmp_path, planted):
    copy = shutil.copytree(PACKAGE, tmp_path / "jaxtrain", ignore=shutil.ignore_patterns("*.pyc"))
    with (copy / "training/checkpoints/saver.py").open("a") as file:
        file.write(f"\n{planted}\n")
    circle = find_circle(copy)
    assert {"jaxtrain.training.checkpoints.saver", "jaxtrain.training.trainer"} <= set(circle)
