import json
import re

import pytest

from jaxtrain.config.keys import unread_keys
from jaxtrain.config.sources import read_settings, resolve


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_starter_config_finds_its_data_and_builds_its_model(command):
    assert "jaxtrain --config train.yaml" in command("init").out
    result = command("inspect", "--config", "train.yaml", "tokenizer.kind=byte", "--json")
    assert list(json.loads(result.out)["tasks"]) == ["text"]


@pytest.mark.parametrize(
    ("recipe", "task"), [("dpo", "sums"), ("grpo", "sums"), ("diffusion", "shapes")]
)
def test_each_other_recipe_has_a_starter_too(command, recipe, task):
    command("init", "--recipe", recipe)
    assert resolve(read_settings("train.yaml")).recipe == recipe
    result = command("inspect", "--config", "train.yaml", "model.num_layers=1", "--json")
    assert list(json.loads(result.out)["tasks"]) == [task]
    assert (
        "diffusion, dpo, grpo, lm, vlm"
        in command("init", "b.yaml", "--recipe", "dop", status=2).err
    )


def test_the_keys_in_its_comments_are_valid_too(command, tmp_path):
    file = tmp_path / "new folder/红楼梦.yaml"
    command("init", file)
    file.write_text(re.sub(r"(?m)^( *)# ( *[a-z_]+:( |$))", r"\1\2", file.read_text()))
    config = resolve(read_settings(str(file)))
    assert config.data.tasks["questions"].fields.prompt == "question"
    assert config.model.lora and config.early_stopping and config.samples.prompts
    assert not unread_keys(config, ["language", "tokenizer"])


@pytest.mark.parametrize("name", ["mine.yaml", "link.yaml", ".", "mine.yaml/inside.yaml"])
def test_nothing_is_overwritten(command, tmp_path, name):
    (tmp_path / "mine.yaml").write_text("seed: 7")
    (tmp_path / "link.yaml").symlink_to("nowhere.yaml")
    assert name in command("init", name, status=2).err
    assert (tmp_path / "mine.yaml").read_text() == "seed: 7"
    assert not (tmp_path / "nowhere.yaml").exists()
