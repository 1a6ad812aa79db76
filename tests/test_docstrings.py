"""Every example in a docstring runs."""

import doctest
import importlib
from pathlib import Path

import pytest

import jaxtrain

ROOT = Path(jaxtrain.__file__).parents[1]
MODULES = sorted(
    ".".join(file.relative_to(ROOT).with_suffix("").parts)
    for file in ROOT.glob("jaxtrain/**/*.py")
    if ">>> " in file.read_text("utf-8")
)


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_in_docstrings_run(name):
    assert len(MODULES) > 10
    results = doctest.testmod(importlib.import_module(name), extraglobs={"jaxtrain": jaxtrain})
    assert results.attempted
    assert not results.failed
