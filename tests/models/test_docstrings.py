import doctest
import importlib

import pytest

MODULES = ["blocks", "lora", "transformer_config", "pretrained.family"]
MODULES += ["lm.transformer", "lm.loss", "lm.generate"]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_in_docstrings_run(name):
    results = doctest.testmod(importlib.import_module(f"jaxtrain.models.{name}"))
    assert results.attempted
    assert not results.failed
