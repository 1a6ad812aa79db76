"""Adapters from PEFT and back, and model folders as `transformers` reads them."""

import dataclasses
import importlib.machinery
import json
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

import jaxtrain
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.models.block_parts import BlockParts
from jaxtrain.pretrained import families, hub, llama
from jaxtrain.pretrained.tokenizer_files import tokenizer_in

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 8))
TEXT = "In 1999 it's cafe\u0301, 1999 times.\n"
LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}


def edit(file, **changes):
    file.write_text(json.dumps(hub.read_json(file) | changes))


def make_base(folder, family="llama", **settings):
    torch.manual_seed(0)
    settings |= {"hidden_size": 16} if family == "gpt2" else LLAMA
    sizes = {"vocab_size": 264, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, **sizes, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(byte_tokenizer().to_json(), encoding="utf-8")
    edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return folder


def make_adapter(base, folder, **options):
    options = {"r": 2, "lora_alpha": 3, "target_modules": "all-linear"} | options
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(model, config).save_pretrained(folder)
    return folder


def their_logits(folder, loader=transformers.AutoModelForCausalLM):
    return loader.from_pretrained(folder).eval()(torch.tensor(TOKENS)).logits.detach().numpy()


def gap(source, expected):
    return float(np.abs(jaxtrain.load(source)(TOKENS) - expected).max())


@pytest.fixture
def train(command, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT * 40, encoding="utf-8")

    def run(*settings, name="run", status=0):
        quiet = ["train={steps: 2, tensorboard: false}", "samples.every=0"]
        data = "data={seq_len: 8, batch_size: 4, val_fraction: 0}"
        where = ["--data", tmp_path / "a.txt", f"run_dir={tmp_path / name}"]
        return command(*where, *quiet, data, *settings, status=status)

    return run


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "family, options",
    [
        ("gpt2", {}),
        ("llama", {"use_rslora": True, "layers_to_transform": [1], "target_modules": ["v_proj"]}),
        ("qwen2", {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"up_proj": 7}}),
        ("qwen3", {"target_modules": ["q_proj", "down_proj"], "lora_dropout": 0.1}),
    ],
)
def test_an_adapter_comes_from_peft_is_trained_and_goes_back(
    command, train, tmp_path, family, options
):
    base, run, out = make_base(tmp_path / "base", family), tmp_path / "run", tmp_path / "out"
    adapter = make_adapter(base, tmp_path / "adapter", **options)
    before = their_logits(adapter, peft.AutoPeftModelForCausalLM)
    assert np.abs(before - their_logits(base)).max() > 0.01
    gaps = [gap(adapter, before)]
    train(f"model.pretrained={adapter}", "optimizer.lr=0", name="still")
    gaps.append(gap(tmp_path / "still", before))

    train(f"model.pretrained={adapter}", "optimizer.lr=0.02")
    shutil.rmtree(adapter)
    if family == "llama":
        train(f"model.pretrained={adapter}", "optimizer.lr=0.02", "train.steps=3")
    assert f"adapter of {base}" in command("export", run, "--out", out, "--adapter").out
    assert peft.LoraConfig.from_pretrained(out).lora_dropout == options.get("lora_dropout", 0)
    after = their_logits(out, peft.AutoPeftModelForCausalLM)
    assert np.abs(after - before).max() > 0.01
    gaps += [gap(run, after), gap(out, after)]
    assert max(gaps) < 1e-4
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    ids = transformers.AutoTokenizer.from_pretrained(out)(TEXT)["input_ids"]
    assert ids == tokenizer_in(run).encode(TEXT) == tokenizer_in(out).encode(TEXT)


def test_an_adapter_that_would_not_reproduce_its_run_is_refused(command, train, tmp_path):
    def refusal(source):
        return command("export", source, "--out", tmp_path / "out", "--adapter", status=2).err

    base, run = make_base(tmp_path / "base"), tmp_path / "run"
    assert "no run with model.lora" in refusal(base)
    train(f"model.pretrained={base}", "model={lora: {rank: 2}, frozen_dtype: bfloat16}")
    assert "frozen_dtype rounded" in refusal(run)
    train(f"model.pretrained={run}", "model.lora.rank=2", name="second")
    assert "is a jaxtrain run" in refusal(tmp_path / "second")
    weights = load_file(base / "model.safetensors")
    save_file({name: x + 1 for name, x in weights.items()}, base / "model.safetensors")
    assert "has changed since" in refusal(run)
    edit(base / "config.json", rms_norm_eps=0.1)
    assert "model.norm_eps" in refusal(run)
    shutil.rmtree(base)
    assert "cannot be checked" in refusal(run)


def test_generate_and_eval_on_an_adapter_give_what_peft_does(command, tmp_path):
    base = make_base(tmp_path / "base")
    adapter = make_adapter(base, tmp_path / "adapter")
    theirs, tokenizer = peft.AutoPeftModelForCausalLM.from_pretrained(adapter), tokenizer_in(base)
    (data := tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    ids = torch.tensor([tokenizer.encode(TEXT)])

    def loss_and_text():
        new = theirs.generate(input_ids=ids[:, :7], max_new_tokens=12, do_sample=False)
        text = "".join(tokenizer.stream(new[0].tolist()))
        return theirs(input_ids=ids, labels=ids).loss.item(), text

    loss, text = loss_and_text()
    with theirs.disable_adapter():
        base_loss, base_text = loss_and_text()
    assert abs(loss - base_loss) > 0.01 and text != base_text
    figures = json.loads(command("eval", adapter, "--data", data, "--json").out)
    assert figures["val/loss"] == pytest.approx(loss, abs=1e-4)
    greedy = ["--prompt", TEXT[:7], "--temperature", 0, "--max-new-tokens", 12]
    assert command("generate", adapter, *greedy).out == f"{text}\n"


def test_an_adapter_needs_a_base_that_transformers_has_a_class_for(command, train, tmp_path):
    train("model={d_model: 16, num_layers: 1, positions: learned}", name="first")
    said = command("export", tmp_path / "first", "--out", tmp_path / "base").out
    assert "only jaxtrain opens it" in said
    train(f"model.pretrained={tmp_path / 'base'}", "model.lora.rank=2")
    said = command("export", tmp_path / "run", "--out", tmp_path / "out", "--adapter", status=2).err
    assert "transformers has no class for its base" in said and not (tmp_path / "out").exists()


def test_an_adapter_needs_a_recipe_that_exports_one(command, train, tmp_path, monkeypatch):
    def make(config):
        return dataclasses.replace(jaxtrain.lm_recipe(config), export_adapter_fn=None)

    (module := types.ModuleType("no_adapters")).make = make
    module.__spec__ = importlib.machinery.ModuleSpec("no_adapters", None)
    monkeypatch.setitem(sys.modules, "no_adapters", module)
    train("recipe=no_adapters:make", "model={d_model: 16, num_layers: 1, lora: {rank: 2}}")
    export = ["export", tmp_path / "run", "--out", tmp_path / "out"]
    assert "has no export_adapter_fn" in command(*export, "--adapter", status=2).err
    assert not (tmp_path / "out").exists()
    command(*export)


def test_adapter_options_that_are_not_implemented_are_refused_by_name(train, tmp_path):
    adapter = make_adapter(make_base(tmp_path / "base"), tmp_path / "adapter")
    refusal = train(f"model.pretrained={adapter}", "model.lora.rank=4", status=2)
    assert "rank is 2, but model.lora.rank is 4" in refusal.err
    file = adapter / "adapter_config.json"
    original = file.read_text()
    options = {"use_dora": True, "modules_to_save": ["lm_head"], "bias": "all", "r": "two"}
    options |= {"peft_type": "IA3", "init_lora_weights": "pissa", "some_new_option": 3}
    for key, value in options.items():
        edit(file, **{key: value})
        with pytest.raises(jaxtrain.ConfigError, match=rf"\b{key}\b"):
            jaxtrain.load(adapter)
        file.write_text(original)


@pytest.mark.parametrize("head", ["differs", "alone"])
def test_the_stored_head_of_a_tied_model_is_read_as_in_transformers(tmp_path, head):
    weights = load_file(make_base(tmp_path) / "model.safetensors")
    edit(tmp_path / "config.json", tie_word_embeddings=True)
    if head == "alone":
        del weights["model.embed_tokens.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert gap(tmp_path, their_logits(tmp_path)) < 1e-4


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("ends", [10, [10, 33]])
def test_end_tokens_come_from_either_config(tmp_path, file, ends):
    (make_base(tmp_path) / "generation_config.json").unlink()
    edit(tmp_path / file, eos_token_id=ends)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    assert tokenizer_in(tmp_path).stop_ids == np.ravel(theirs.eos_token_id).tolist()


@pytest.mark.parametrize(
    "file, keys",
    [
        ("special_tokens_map.json", {"eos_token": "<b>", "additional_special_tokens": ["<a>"]}),
        ("added_tokens.json", {"<b>": 258, "<a>": 257}),
        (
            "tokenizer_config.json",
            {
                "added_tokens_decoder": {
                    258: {"content": "<a>", "lstrip": True},
                    257: {"content": "<b>"},
                }
            },
        ),
    ],
)
def test_tokens_that_tokenizer_json_lacks_get_the_ids_of_transformers(tmp_path, file, keys):
    edit(make_base(tmp_path) / file, **keys)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)("x <a>y<b>")["input_ids"]
    assert tokenizer_in(tmp_path).encode("x <a>y<b>") == ids and {257, 258} < set(ids)


def test_a_qwen2_folder_is_tokenized_as_in_transformers(tmp_path):
    alone = tokenizers.Tokenizer.from_file(str(make_base(tmp_path, "qwen2") / "tokenizer.json"))
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT)["input_ids"]
    assert tokenizer_in(tmp_path).encode(TEXT) == ids != alone.encode(TEXT).ids


@pytest.mark.parametrize(
    "shape",
    ["qkv_bias: true", "qk_norm: true", "positions: learned, norm: layernorm, activation: gelu"],
)
def test_every_shape_exports_with_the_runs_own_ids(command, train, tmp_path, shape):
    run, out = tmp_path / "run", tmp_path / "out"
    train(
        f"model={{d_model: 16, num_layers: 1, {shape}}}", "optimizer.lr=0.05", "tokenizer.kind=bpe"
    )
    command("export", run, "--out", out)
    ids = transformers.AutoTokenizer.from_pretrained(out)(TEXT)["input_ids"]
    assert ids == tokenizer_in(run).encode(TEXT) == tokenizer_in(out).encode(TEXT)
    assert gap(run, their_logits(out)) < 1e-4
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1


def test_generation_settings_outlive_the_base_and_unused_ones_are_named(command, train, tmp_path):
    base, out = make_base(tmp_path / "base", attention_dropout=0.1), tmp_path / "out"
    settings = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "pad_token_id": 5}
    settings["eos_token_id"] = [10, 33]
    edit(base / "generation_config.json", **settings)
    edit(base / "config.json", new_setting=2)
    assert "sets new_setting to 2" in train(f"model.pretrained={base}", status=2).err
    edit(base / "config.json", new_setting=None, unsloth_version="1")
    said = train(f"model.pretrained={base}").err
    assert "attention_dropout=0.1, " in said and "top_p=0.9" in said
    shutil.rmtree(base)
    command("export", tmp_path / "run", "--out", out)
    kept = transformers.AutoModelForCausalLM.from_pretrained(out).generation_config
    assert {key: getattr(kept, key) for key in settings} == settings


def test_hub_names_reach_subfolders_and_adapters_beside_a_local_folder(
    command, train, tmp_path, monkeypatch
):
    repo = tmp_path / "cache/models--owner--repo"
    base = make_base(repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(base.name)
    expected = their_logits(make_adapter(base, base / "tuned/last"), peft.AutoPeftModelForCausalLM)
    edit(base / "tuned/last/adapter_config.json", base_model_name_or_path="owner/repo")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repo.parent))
    monkeypatch.chdir(tmp_path)
    Path("owner").mkdir()
    assert gap("owner/repo/tuned/last", expected) < 1e-4
    with pytest.raises(jaxtrain.ConfigError, match="owner/repo/typo"):
        jaxtrain.load("owner/repo/typo")

    train("model.pretrained=owner/repo/tuned/last")
    command("export", "run", "--out", "out", "--adapter")
    options = hub.read_json(Path("out/adapter_config.json"))
    assert (options["base_model_name_or_path"], options["revision"]) == ("owner/repo", base.name)
    train("model.pretrained=owner/repo/tuned/last", "model.lora=null", "optimizer.lr=0", name="all")
    assert gap("all", expected) < 1e-4
    assert (
        "no run with model.lora"
        in command("export", "all", "--out", "b", "--adapter", status=2).err
    )


def test_a_run_remembers_its_family_and_is_built_of_its_parts(
    command, train, tmp_path, monkeypatch
):
    """This family has Llama's shapes, so that only its name tells the two apart."""
    after = dataclasses.replace(
        llama.FAMILY,
        model_type="norms_after",
        block_parts=lambda shape: [BlockParts(norm_place="after")] * shape.num_layers,
    )
    monkeypatch.setattr(families, "FAMILIES", (*families.FAMILIES, after))
    as_llama = their_logits(base := make_base(tmp_path / "base"))
    edit(base / "config.json", model_type="norms_after")
    expected = jaxtrain.load(base)(TOKENS)
    assert np.abs(expected - as_llama).max() > 0.01

    train(f"model.pretrained={base}", "optimizer.lr=0", name="first")
    shutil.rmtree(base)
    train(f"model.pretrained={tmp_path / 'first'}", "optimizer.lr=0")
    command("export", tmp_path / "run", "--out", out := tmp_path / "out")
    assert hub.read_json(out / "config.json")["model_type"] == "norms_after"
    assert max(gap(tmp_path / "run", expected), gap(out, expected)) < 1e-5
