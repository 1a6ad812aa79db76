"""`tokenizer.add` with the language model."""

import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.data.tokenizer.new_tokens import new_ids, spelled_out, with_new_tokens
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer


@given(st.lists(st.text("aé字 <>_{}", min_size=1).map("<{}>".format), min_size=1, unique=True))
def test_each_is_one_new_id_that_gives_its_text_back(tokens):
    plain = byte_tokenizer()
    tokenizer = with_new_tokens(plain, tokens)
    ids = new_ids(tokenizer, tokens)
    assert ids == tuple(range(plain.vocab_size, plain.vocab_size + len(tokens)))
    assert list(tokenizer.stream(ids)) == tokens
    assert with_new_tokens(tokenizer, tokens).fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize("entry", ["<a{3..1}>", "{0..1}{0..1}", " ", "<a{0..999999999}>"])
def test_a_wrong_range_is_refused(entry):
    with pytest.raises(jaxtrain.ConfigError, match=r"tokenizer\.add"):
        spelled_out([entry])


@pytest.mark.parametrize(("tied", "rows"), [(True, 257), (False, 258)])
def test_their_rows_train_under_lora_and_are_exported(command, tmp_path, tied, rows):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    base, run, merged, adapter = (tmp_path / name for name in ("base", "run", "merged", "adapter"))
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=rows, num_hidden_layers=1, tie_word_embeddings=tied, **sizes
    )
    (start := transformers.LlamaForCausalLM(config)).save_pretrained(base)
    (base / "tokenizer.json").write_text(byte_tokenizer().to_json(), encoding="utf-8")
    (data := tmp_path / "a.jsonl").write_text('{"prompt": "<A>", "completion": "<x1>"}\n' * 8)
    keys = [f"model={{pretrained: {base}, lora: {{rank: 2}}}}", "tokenizer.add=[<A>, '<x{0..1}>']"]
    keys += ["data={seq_len: 8, batch_size: 4, val_fraction: 0}", "samples.every=0"]
    command("--data", data, f"run_dir={run}", *keys, "train.steps=2", "optimizer.lr=0.01")
    command("export", run, "--out", merged)
    assert (
        "resize_token_embeddings(260)" in command("export", run, "--adapter", "--out", adapter).out
    )

    ids = transformers.AutoTokenizer.from_pretrained(merged)("<A>a<x1>")["input_ids"]
    assert (ids[0], ids[2]) == (257, 259)
    ours = jax.jit(lambda model: model(np.array([ids])))(jaxtrain.load(run))
    opened = transformers.AutoModelForCausalLM.from_pretrained(merged)
    for model in (opened, peft.AutoPeftModelForCausalLM.from_pretrained(adapter)):
        np.testing.assert_allclose(ours, model(torch.tensor([ids])).logits.detach(), atol=1e-5)
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(model, table)().weight.detach()[:] for model in (start, opened))
        assert torch.equal(new[:257], old[:257])
        assert 1e-3 < (new[257] - old[:257].mean(0)).abs().max() < 0.03

    # The adapter opens again, and its rows go on training.
    def logits(source):
        return jax.jit(lambda model: model(np.array([ids])))(jaxtrain.load(source))

    np.testing.assert_allclose(logits(adapter), ours, atol=1e-5)
    more = ["--data", data, *keys[2:], f"model.pretrained={adapter}", "train.steps=2"]
    command(*more, f"run_dir={tmp_path / 'still'}", "optimizer.lr=0")
    np.testing.assert_allclose(logits(tmp_path / "still"), ours, atol=1e-5)
    command(*more, f"run_dir={tmp_path / 'more'}", "optimizer.lr=0.01")
    shutil.rmtree(adapter)
    command("export", tmp_path / "more", "--adapter", "--out", adapter)
    again = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    expected = again(torch.tensor([ids])).logits.detach()
    np.testing.assert_allclose(logits(tmp_path / "more"), expected, atol=1e-5)
    rows = (m.embed_tokens[...][257] for m in map(jaxtrain.load, (adapter, merged)))
    assert np.abs(np.subtract(*rows)).max() > 1e-3
    assert "cannot see" in command("generate", run, "--image", data, status=2).err
