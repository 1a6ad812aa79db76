"""What the release of format 1 computed and stored, which every later version must match."""

import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).with_name("fixtures")
PINNED = json.loads((FIXTURES / "pinned.json").read_text())
RUN = Path("run")


@pytest.fixture
def enter_a_copy(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / "copy"))


def assert_losses(logged, pinned):
    for key, curve in pinned.items():
        expected = {int(step): loss for step, loss in curve.items()}
        assert logged(RUN, key) == pytest.approx(expected, rel=1e-4), key


@pytest.mark.usefixtures("rules_of_format_2")
@pytest.mark.parametrize("name", PINNED["curves"])
def test_a_new_run_follows_the_pinned_curve(name, command, logged, enter_a_copy):
    enter_a_copy("curves")
    command(*PINNED["curves"][name]["arguments"], "mesh.data=2")
    assert_losses(logged, PINNED["curves"][name]["losses"])


@pytest.mark.parametrize("name", PINNED["resumed"])
def test_a_stored_run_evaluates_and_goes_on_as_it_did(name, command, logged, enter_a_copy):
    enter_a_copy(name)
    stored = logged(RUN, "val/loss")
    for checkpoint, expected in (("latest", stored[4]), ("best", min(stored.values()))):
        results = json.loads(command("eval", RUN, "--checkpoint", checkpoint, "--json").out)
        assert results["val/loss"] == pytest.approx(expected, rel=1e-4)
    assert "from step 4" in command("run_dir=run", "train.steps=8").err
    assert_losses(logged, PINNED["resumed"][name])


def test_the_stored_lora_run_exports_without_its_data_or_base(command, enter_a_copy):
    enter_a_copy("format_1_lora")
    expected = json.loads(command("eval", RUN, "--data", "sums.jsonl", "--json").out)
    shutil.rmtree("base")
    Path("chats.jsonl").unlink()
    command("export", RUN, "--out", "tuned")
    found = json.loads(command("eval", "tuned", "--data", "sums.jsonl", "--json").out)
    assert found["val/loss"] == pytest.approx(expected["val/loss"], rel=1e-4)


def test_the_stored_diffusion_run_draws_without_its_data(command, enter_a_copy):
    enter_a_copy("format_1_diffusion")
    shutil.rmtree("pictures")
    command("generate", RUN, "--prompt", "dark", "--steps", 2, "--out", "drawn")
    assert list(Path("drawn").glob("*.png"))
