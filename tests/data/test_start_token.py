"""A tokenizer's start token opens each file and each window of a running text."""

import numpy as np
import pytest
import tokenizers

import jaxtrain
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer

TEXTS = ["First text, here.", "And a second one."]


@pytest.fixture
def rows_under(tmp_path):
    def prepare(start):
        backend = tokenizers.Tokenizer.from_str(byte_tokenizer().to_json())
        backend.add_special_tokens([start])
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{start} $A", special_tokens=[(start, backend.token_to_id(start))]
        )
        backend.save(str(tmp_path / "tokenizer.json"))
        for number, text in enumerate(TEXTS):
            (tmp_path / f"{number}.txt").write_text(text)
        tasks = {"t": {"path": str(tmp_path / "*.txt")}}
        data = {"tasks": tasks, "val_fraction": 0, "batch_size": 1, "seq_len": 8}
        keys = {"data": data, "tokenizer": {"path": str(tmp_path / "tokenizer.json")}}
        found = jaxtrain.prepare(jaxtrain.Config.model_validate(keys))
        rows = found.tasks["t"].take(np.arange(len(found.tasks["t"])))
        assert found.prepared.parts["t"].train.targets == rows["mask"].sum()
        return rows, found.tokenizer.decode

    return prepare


@pytest.mark.parametrize(
    ("start", "between"), [("<s>", "<|endoftext|><s>"), ("<|endoftext|>",) * 2]
)
def test_every_token_is_scored_once_behind_a_start_token(rows_under, start, between):
    rows, decode = rows_under(start)
    assert {decode(row[:1]) for row in rows["inputs"]} == {start}
    assert decode(rows["targets"][rows["mask"]]) == "<|endoftext|>".join(TEXTS)
    assert decode(rows["targets"].ravel()).startswith(between.join(TEXTS))
    np.testing.assert_array_equal(rows["inputs"][:, 1:], rows["targets"][:, :-1])


def test_a_stored_run_keeps_its_windows(rows_under, rules_of_format_2):
    rows, decode = rows_under("<s>")
    assert decode(rows["inputs"].ravel()).startswith("<|endoftext|>".join(TEXTS))
