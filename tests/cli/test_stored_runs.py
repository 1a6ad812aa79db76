"""`chat`, `inspect RUN`, and runs whose data is no longer read as it was."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxtrain

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN = Path("run")


@pytest.fixture(autouse=True)
def inside_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_1_lora", tmp_path / "copy"))


@pytest.fixture
def chat(command, monkeypatch):
    """Gives the command's result and the prompts that the model got. It always answers "ok"."""
    tokenizer, prompts = jaxtrain.Tokenizer.from_file(RUN), []

    def generate(model, given, **options):
        prompts.append(
            tokenizer.decode(given[0]).replace(tokenizer.decode([tokenizer.eot_id]), "$")
        )
        return iter(np.array(tokenizer.encode("ok"))[:, None])

    def run(lines, *arguments, source="base", status=0):
        monkeypatch.setattr("jaxtrain.recipes.parts.sampler.generate", generate)
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        return command("chat", source, *arguments, status=status), prompts

    return run


def test_each_turn_is_answered_with_the_history_before_it(chat):
    result, prompts = chat("a\r\n\nb", "--system", "S")
    assert result.out == "ok\nok\n"
    first = "System:\nS\nUser:\na\nAssistant:\n"
    assert prompts == [first, f"{first}ok$User:\nb\nAssistant:\n"]


def test_a_long_chat_loses_its_oldest_turns_and_says_so(chat):
    result, prompts = chat("a\nb\nc\n", "--system", "S")
    assert prompts[-1].startswith("System:\nS\nUser:\nb\n") and "oldest" in result.err


def test_a_model_trained_on_completions_gets_its_prompts_as_in_training(chat):
    result, prompts = chat("1 + 2\n3 + 4\n", source=RUN)
    assert prompts == ["1 + 2\n", "3 + 4\n"] and "no history" in result.err
    assert "--system" in chat("a\n", "--system", "S", source=RUN, status=2)[0].err


def test_a_first_turn_is_what_generate_gives(command, monkeypatch):
    options = ["--temperature", 0, "--max-new-tokens", 5]
    monkeypatch.setattr("sys.stdin", io.StringIO("Say red\n"))
    expected = command("generate", "base", "--chat", "--prompt", "Say red", *options).out
    assert "Say red\n" + command("chat", "base", *options).out == expected


def test_a_recipe_that_cannot_chat_says_so(command):
    assert "to chat with" in command("chat", FIXTURES / "format_1_diffusion/run", status=2).err


def test_inspect_shows_a_run_with_or_without_its_data(command, logged):
    report, losses = json.loads(command("inspect", RUN, "--json").out), logged(RUN, "val/loss")
    assert (report["run"]["step"], report["run"]["checkpoints"]) == (4, [2, 4])
    assert report["run"]["best"] == min(losses, key=losses.get)
    assert report["run"]["last"]["val/loss"] == {"step": 4, "value": losses[4]}
    assert list(report["tasks"]) == ["chats", "sums"] and report["parameters"]["frozen"]
    Path("sums.jsonl").unlink()
    result = command("inspect", RUN)
    assert "saved at step 4" in result.out and "sums.jsonl" in result.err
    assert "no run folder" in command("inspect", "chats.jsonl", status=2).err


def edit_records(change):
    """Adds what format 1 passed over, so the run is one that could have been trained on this."""
    rows = [json.loads(line) for line in Path("sums.jsonl").read_text().splitlines()]
    Path("sums.jsonl").write_text("".join(json.dumps(row | change(row)) + "\n" for row in rows))


def test_a_misread_run_evaluates_and_its_resume_names_the_way_on(command):
    edit_records(lambda row: {"label": row["completion"] != "5"})
    refusal = command("run_dir=run", "train.steps=6", status=2).err
    assert "new run from its weights" in refusal
    result = command("eval", RUN)
    assert "val/loss" in result.out and "not what the run used" in result.err
    keys = ["data={batch_size: 4, pack: false}", "train.steps=1", "samples.every=0"]
    command("--data", "sums.jsonl", "run_dir=next", "model.pretrained=run", *keys)

    # A run of today's rules has no such excuse.
    edit_records(lambda row: {"label": True})
    assert "model.pretrained" in command("run_dir=next", "train.steps=2", status=2).err
    assert "has changed" in command("eval", "next", status=2).err


def test_data_that_is_now_refused_is_named(command):
    edit_records(lambda row: {"audio": "a.wav"})
    refusal = command("run_dir=run", "train.steps=6", status=2).err
    assert "sums.jsonl line 1 has sound" in refusal
