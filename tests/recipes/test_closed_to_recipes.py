"""No code outside a recipe asks which one is running, and a text recipe uses only public names."""

import ast
from pathlib import Path

import pytest

import jaxtrain
from jaxtrain.recipes.registry import BUILT_IN

PACKAGE = Path(jaxtrain.__file__).parent
FOLDERS = [f"jaxtrain.recipes.{name}" for name in BUILT_IN]


def questions(source):
    """The lines that compare or look up a recipe's name or topics, or import a built-in recipe."""

    def names_a_recipe(node):
        return any(
            (isinstance(part, ast.Attribute) and part.attr in ("recipe", "reads"))
            or (isinstance(part, ast.Constant) and part.value in BUILT_IN)
            or (isinstance(part, ast.Name) and part.id == "Topic")
            for part in ast.walk(node)
        )

    lines = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Dict(keys=keys):
                asks = any(ast.unparse(key).startswith("Topic.") for key in keys if key)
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
    allowed += [
        PACKAGE / "config/schema.py",
        PACKAGE / "config/keys.py",
    ]  # They sort keys by topic.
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
        "Topic.VISION in topics",
        "'vision' in recipe.reads",
        "hints = {Topic.LATENTS: 1}",
        "from jaxtrain.recipes import lm",
        "from jaxtrain.recipes.diffusion.samples import Sampler",
    ],
)
def test_the_check_finds_a_planted_question(planted):
    assert questions(planted) == [1]


def private_imports(source, recipe):
    """What a recipe's file takes of jaxtrain that is neither a public name nor its own folder."""
    public = set(jaxtrain.__all__) - {f"{name}_recipe" for name in BUILT_IN}
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            module = "jaxtrain.relative" if node.level else node.module
            names += [f"{module}.{name.name}" for name in node.names]
        elif isinstance(node, ast.Import):  # Its attributes could not be checked.
            names += [f"{name.name}.*" for name in node.names]
    return [
        name
        for name in names
        if name.startswith("jaxtrain.")
        and name.removeprefix("jaxtrain.") not in public
        and not name.startswith(f"jaxtrain.recipes.{recipe}.")
    ]


@pytest.mark.parametrize("recipe", ["lm", "dpo", "grpo", "vlm"])
def test_a_text_recipe_imports_only_public_names(recipe):
    files = list((PACKAGE / "recipes" / recipe).rglob("*.py"))
    assert len(files) > 2
    assert [name for f in files for name in private_imports(f.read_text("utf-8"), recipe)] == []


@pytest.mark.parametrize(
    "planted",
    [
        "from jaxtrain.recipes.parts.data import prepare",
        "from jaxtrain.recipes.lm.recipe import lm_recipe",
        "from jaxtrain import lm_recipe",
        "from jaxtrain import errors",
        "from ..lm import settings",
        "import jaxtrain",
        "def f():\n    import jaxtrain.core.step",
    ],
)
def test_the_check_finds_a_planted_import(planted):
    assert len(private_imports(planted, "dpo")) == 1
