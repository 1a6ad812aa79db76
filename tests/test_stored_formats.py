"""Stored runs of format 2 open and go on, and a run of format 1 passes safely to format 2."""

import json
import re
import shutil
from pathlib import Path

import pytest

from jaxtrain.training.checkpoints import folders, store
from jaxtrain.training.checkpoints.checkpoint import find_damage, read_info
from jaxtrain.training.checkpoints.layout import saved_folders
from tests.stored_rows import recording_rows
from tests.test_released import FIXTURES, PINNED, RUN, assert_losses

RESUMED = json.loads((FIXTURES / "format_2/resumed.json").read_text())
RECIPES = json.loads((FIXTURES / "format_2/pinned.json").read_text())
GO_ON = ["run_dir=run", "train.steps=8"]


def formats():
    return {step: read_info(folder)["format"] for step, folder in saved_folders(RUN).items()}


@pytest.mark.parametrize("name", RESUMED)
def test_a_run_of_format_2_evaluates_and_goes_on(name, command, logged, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_2" / name, tmp_path / "copy"))
    assert formats() == {2: 2, 4: 2}
    results = json.loads(command("eval", RUN, "--checkpoint", "best", "--json").out)
    assert results["val/loss"] == pytest.approx(min(logged(RUN, "val/loss").values()), rel=1e-4)
    assert "from step 4" in command(*GO_ON).err
    assert_losses(logged, RESUMED[name])


@pytest.fixture
def enter_a_copy(name, tmp_path, monkeypatch):
    if name == "latent":
        pytest.importorskip("diffusers")
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_2" / name, tmp_path / "copy"))


@pytest.mark.usefixtures("enter_a_copy")
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipes_run_goes_on_with_the_rows_that_it_had(name, command, logged):
    with recording_rows() as rows:
        assert "from step 4" in command(*GO_ON).err
    for part in ("trained", "held_out"):
        expected = [
            row | {"sums": pytest.approx(row["sums"], abs=0.01)} if "sums" in row else row
            for row in RECIPES[name][part]
        ]
        assert expected and rows[part] == expected
    assert_losses(logged, RECIPES[name]["losses"])


@pytest.mark.usefixtures("enter_a_copy")
@pytest.mark.parametrize(
    "name, source",
    [(name, "exported") for name in RECIPES] + [(n, "adapter") for n in RECIPES if n != "latent"],
)
def test_each_recipes_export_opens_without_its_run(name, source, command):
    shutil.rmtree(RUN)
    data = "pictures" if name == "latent" else "data.jsonl"
    results = json.loads(command("eval", source, "--data", data, "--json", "data.prefetch=1").out)
    assert results["val/loss"] == pytest.approx(RECIPES[name]["exported_loss"], rel=1e-4)


@pytest.mark.usefixtures("enter_a_copy")
@pytest.mark.parametrize("name", [name for name in RECIPES if name != "latent"])
def test_each_recipes_run_keeps_to_its_fingerprints_over_resumes(name, command):
    command("run_dir=run", "train.steps=5")
    assert "from step 5" in command("run_dir=run", "train.steps=6").err
    first, second, *rest = Path("data.jsonl").read_text("utf-8").splitlines(keepends=True)
    Path("data.jsonl").write_text("".join([*rest, second, first]), "utf-8")
    assert "the content is not what the run has used" in command(*GO_ON, status=2).err


def test_the_runs_of_format_2_name_no_absolute_path():
    for file in filter(Path.is_file, FIXTURES.glob("format_2/*/run/**/*")):
        assert not re.search(rb"[ \"']/\w+/\w+", file.read_bytes()), file


def test_a_flipped_bit_in_the_number_of_format_1_is_damage(tmp_path):
    run = shutil.copytree(FIXTURES / "format_1_lora/run", tmp_path / "run")
    info = run / "checkpoints/4/checkpoint.json"
    info.write_text(info.read_text().replace('"format": 1', '"format": 3'))
    assert store.find(run).name == "2"


def test_a_run_of_format_1_loses_nothing_at_any_moment_of_its_first_resume(
    command, logged, tmp_path, monkeypatch
):
    def copying_the_run(function):
        def wrapped(*arguments):
            # A copy is what a kill would leave. Nothing else writes checkpoints at these moments.
            function(*arguments)
            copy = tmp_path / str(len(moments))
            moments.append(shutil.copytree(RUN / "checkpoints", copy / "checkpoints").parent)
            shutil.copy(RUN / "run.json", copy)

        return wrapped

    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_1_lora", tmp_path / "copy"))
    moments = []
    with monkeypatch.context() as patch:
        for name in ("seal", "move", "tidy"):
            patch.setattr(folders, name, copying_the_run(getattr(folders, name)))
        command("run_dir=run", "train.steps=6")
    assert formats() == {4: 1, 6: 2}
    assert [read_info(shared)["format"] for shared in RUN.glob("checkpoints/frozen-*")] == [2]

    steps = []
    for run in moments:
        written = {read_info(file.parent)["format"] for file in run.rglob("checkpoint.json")}
        assert json.loads((run / "run.json").read_text())["format"] >= max(written)
        steps.append(store.prepare_resume(run))
        assert not any(map(find_damage, saved_folders(run).values()))
        assert not list(run.glob("checkpoints/*.*"))
    assert steps == sorted(steps) and set(steps) == {4, 6}

    command(*GO_ON)
    assert formats()[8] == 2
    assert_losses(logged, PINNED["resumed"]["format_1_lora"])
