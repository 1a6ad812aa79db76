from pathlib import Path

import numpy as np
import pytest

import jaxtrain
from examples import vision_language as example

CONFIG = Path(example.__file__).with_suffix(".yaml")


def test_only_the_suffix_and_its_end_are_scored():
    row = example.encode({"image": np.zeros((5, 7, 3), np.uint8), "prefix": "q?", "suffix": "ab"})
    assert row["targets"][row["mask"]].tolist() == [*b"ab", example.END]
    assert row["inputs"][row["mask"]].tolist() == [example.START, *b"ab"]


def test_the_trained_models_answers_depend_on_the_picture(command, logged, tmp_path):
    run, data = tmp_path / "run", tmp_path / "data"
    keys = [f"run_dir={run}", f"recipe_args.folder={data}"]
    keys += ["train={tensorboard: false, progress_bar: false, eval_every: 0, steps: 120}"]
    command("--config", CONFIG, *keys, "mesh.data=1", "checkpoint.keep_best=0")
    model, val = jaxtrain.load(run), jaxtrain.JSONLSource(data / "val.jsonl")
    for task, source in val.split_by_field("task").items():
        rows = list(source)
        truth = np.array([row["suffix"] for row in rows])
        said = np.array([example.answer(model, row["image"], row["prefix"]) for row in rows])
        # A task asks one question, with three equally common answers: blind, a third is the best.
        assert len({row["prefix"] for row in rows}) == 1
        assert np.unique(truth, return_counts=True)[1].tolist() == [15, 15, 15]
        assert (said == truth).mean() > 0.7
        assert logged(run, f"val/exact_match/{task}")[120] == pytest.approx((said == truth).mean())
    assert "val/0.png: what colour? red" in (run / "samples/step_00000120.txt").read_text()
