"""Code outside a built-in recipe's folder must not ask which recipe is running."""

import ast
from pathlib import Path

import pytest

import jaxtrain
from jaxtrain.recipes.registry import BUILT_IN

PACKAGE = Path(jaxtrain.__file__).parent
FOLDERS = [f"jaxtrain.recipes.{name}" for name in BUILT_IN]


def questions(source):
    """The lines that compare or look up a recipe's name, or import a built-in recipe."""

    def names_a_recipe(node):
        return any(
            (isinstance(part, ast.Attribute) and part.attr == "recipe")
            or (isinstance(part, ast.Constant) and part.value in BUILT_IN)
            for part in ast.walk(node)
        )

    lines = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare():
                asks = names_a_recipe(node)
            case ast.Subscript(slice=key) | ast.Match(subject=key):
                asks = names_a_recipe(key)
            case ast.Call(func=ast.Attribute(value=owner, attr=method), args=arguments):
                is_lookup = method == "get" and any(map(names_a_recipe, arguments[:1]))
                asks = is_lookup or (isinstance(owner, ast.Attribute) and owner.attr == "recipe")
            case ast.Import(names=names) | ast.ImportFrom(names=names):
                module = getattr(node, "module", None)
                imported = [f"{module}.{n.name}" if module else n.name for n in names]
                asks = any(f"{name}.".startswith(f"{f}.") for name in imported for f in FOLDERS)
            case _:
                asks = False
        if asks:
            lines.append(node.lineno)
    return lines


def test_only_the_registry_and_the_recipes_know_the_recipes():
    allowed = [PACKAGE / "recipes" / name for name in (*BUILT_IN, "registry.py")]
    files = [f for f in PACKAGE.rglob("*.py") if not any(map(f.is_relative_to, allowed))]
    assert len(files) > 50
    found = {str(f): lines for f in files if (lines := questions(f.read_text("utf-8")))}
    assert found == {}


@pytest.mark.parametrize(
    "planted",
    [
        "if config.recipe != other: pass",
        "x = 1 if name in ('lm', 'mine') else 2",
        "makers[config.recipe](config)",
        "makers.get(config.recipe)",
        "config.recipe.startswith('l')",
        "match config.recipe:\n    case _: pass",
        "from jaxtrain.recipes import lm",
        "from jaxtrain.recipes.diffusion.samples import Sampler",
    ],
)
def test_the_check_finds_a_planted_question(planted):
    assert questions(planted) == [1]
