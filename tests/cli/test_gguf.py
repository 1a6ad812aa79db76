"""`export --out FILE.gguf`, read back with the `gguf` package.

`benchmarks/llama_cpp.py` compares such files with llama.cpp itself.
"""

import json
import sys

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file
from tokenizers import normalizers, pre_tokenizers

from jaxtrain.data.tokenizer.qwen2 import split_as_qwen
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.pretrained import gemma3
from jaxtrain.pretrained.gguf_file import write_gguf
from jaxtrain.pretrained.gguf_model import gguf_model
from jaxtrain.pretrained.gguf_vocabulary import vocabulary_keys
from jaxtrain.recipes import exporting
from jaxtrain.storage.paths import as_path
from tests.families import GEMMA3, GLOBAL, LOCAL
from tests.gguf_models import save_tiny

gguf = pytest.importorskip("gguf")

MARK = "\u2581"
SHAPE = {"vocab_size": 9, "max_len": 64, "d_model": 8, "num_heads": 2, "num_layers": 1, "d_ff": 8}


def read(file):
    """The keys, the tensors in float32, and the tensors' types."""
    reader = gguf.GGUFReader(file)
    return (
        {name: field.contents() for name, field in reader.fields.items()},
        {x.name: gguf.dequantize(x.data, x.tensor_type) for x in reader.tensors},
        {x.name: x.tensor_type.name for x in reader.tensors},
    )


def renamed(folder, architecture):
    """A folder's tensors, under the names that the `gguf` package has for them."""
    [kind] = [kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(kind, 2)
    stored = load_file(folder / "model.safetensors")
    return {names.get_name(name, (".weight", ".bias")): x for name, x in stored.items()}


def assert_same_tensors(found, expected, architecture, width, tolerance=1e-6):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            pairs = [x for n in range(width // 2) for x in (n, n + width // 2)]
            value = value[[head + n for head in range(0, len(value), width) for n in pairs]]
        if name in ("token_embd.weight", "output.weight"):
            value = value[: len(found[name])]
        assert np.abs(found[name] - value).max() <= tolerance * np.abs(value).max(), name


@pytest.fixture(scope="module")
def run(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    records = [{"prompt": f"What follows {n}?", "completion": f"Café {n + 1}"} for n in range(40)]
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    command(
        *("--data", folder / "a.jsonl", f"run_dir={folder / 'run'}", "samples.every=0"),
        "model={d_model: 32, num_heads: 4, num_kv_heads: 2, num_layers: 1, d_ff: 40}",
        "data={seq_len: 32, batch_size: 4, val_fraction: 0}",
        "train={steps: 2, tensorboard: false}",
        "tokenizer={vocab_size: 280, add: ['<loc>']}",
    )
    command("export", folder / "run", "--out", folder / "folder")
    return folder / "run"


@pytest.mark.parametrize(
    ("options", "kind", "ragged_kind", "tolerance"),
    [
        ([], "F16", "F16", 2**-11),
        (["--dtype", "q8_0"], "Q8_0", "F16", 1 / 200),
        (["--dtype", "bfloat16"], "BF16", "BF16", 2**-8),
    ],
)
def test_a_run_has_its_folders_weights(
    command, run, tmp_path, options, kind, ragged_kind, tolerance
):
    assert "llama.cpp opens" in command("export", run, "--out", tmp_path / "a.gguf", *options).out
    assert [path.name for path in tmp_path.iterdir()] == ["a.gguf"]
    _, tensors, kinds = read(tmp_path / "a.gguf")
    assert_same_tensors(tensors, renamed(run.parent / "folder", "llama"), "llama", 8, tolerance)
    names = [f"blk.0.{name}.weight" for name in ("attn_q", "ffn_down", "attn_norm")]
    assert [kinds[name] for name in names] == [kind, ragged_kind, "F32"]


def test_a_runs_tokenizer_is_rebuilt_from_the_file(command, run, tmp_path):
    command("export", run, "--out", tmp_path / "a.gguf")
    keys, tensors, _ = read(tmp_path / "a.gguf")
    names = ("tokens", "token_type", "merges", "pre", "eos_token_id", "add_bos_token")
    tokens, types, merges, pre, end, adds_start = (keys[f"tokenizer.ggml.{x}"] for x in names)
    assert (pre, tokens[end], adds_start) == ("gpt-2", "<|endoftext|>", False)
    assert len(tokens) == len(tensors["token_embd.weight"]) == keys["llama.vocab_size"]
    added = {text: gguf.TokenType(x).name for text, x in zip(tokens, types, strict=True) if x != 1}
    assert added == {"<|endoftext|>": "CONTROL", "<loc>": "USER_DEFINED"}
    vocabulary = {text: id_ for id_, text in enumerate(tokens)}
    pairs = [tuple(merge.split(" ")) for merge in merges]
    rebuilt = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs))
    rebuilt.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    rebuilt.add_tokens(list(added))
    rng, ours = np.random.default_rng(0), Tokenizer.from_file(run)
    for _ in range(50):
        text = "".join(rng.choice(["What", " follows", "Café", " ", "\n", "12", "好", *added], 9))
        assert rebuilt.encode(text).ids == ours.encode(text)
    settings = json.loads((run.parent / "folder" / "tokenizer_config.json").read_text())
    assert keys["tokenizer.chat_template"] == settings["chat_template"]


def test_bad_requests_write_nothing(command, run, tmp_path, monkeypatch):
    def error(name, *options):
        return command("export", run, "--out", tmp_path / name, *options, status=2).err

    (tmp_path / "old.gguf").write_text("mine")
    assert "exists" in error("old.gguf")
    assert "Leave --adapter out" in error("a.gguf", "--adapter")
    assert "ends in .gguf" in error("folder", "--dtype", "q8_0")

    def overtaken(*arguments):
        (tmp_path / "late.gguf").write_text("mine")
        return write_gguf(*arguments)

    monkeypatch.setattr(exporting, "write_gguf", overtaken)
    assert "exists" in error("late.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install 'jaxtrain[gguf]'" in error("a.gguf")
    left = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert left == {"old.gguf": "mine", "late.gguf": "mine"}


@pytest.mark.parametrize("model_type", ["jaxtrain_diffusion", "idefics3"])
def test_models_of_pictures_are_refused(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ConfigError, match="text alone"):
        write_gguf(tmp_path, tmp_path / "a.gguf", "float16")


def test_a_file_goes_to_a_bucket_once(command, run, bucket):
    command("export", run, "--out", f"{bucket}/a.gguf")
    assert as_path(f"{bucket}/a.gguf").read_bytes().startswith(b"GGUF")
    assert "exists" in command("export", run, "--out", f"{bucket}/a.gguf", status=2).err


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("llama_biases", "llama"), ("mistral", "llama"), ("qwen2", "qwen2"), ("qwen3", "qwen3")],
)
def test_families_have_the_names_of_the_gguf_package(tmp_path, name, architecture):
    pytest.importorskip("torch")
    write_gguf(folder := save_tiny(tmp_path / name, name), tmp_path / "a.gguf", "float32")
    keys, tensors, _ = read(tmp_path / "a.gguf")
    assert keys["general.architecture"] == architecture
    assert len(tensors["token_embd.weight"]) == 257  # Of 264: the rest are padding.
    assert_same_tensors(tensors, renamed(folder, architecture), architecture, 16)


def test_gemmas_norms_hold_their_offset_and_the_scale_of_attention(tmp_path):
    pytest.importorskip("torch")
    write_gguf(folder := save_tiny(tmp_path / "m", "gemma3"), tmp_path / "a.gguf", "float32")
    keys, tensors, _ = read(tmp_path / "a.gguf")
    expected = {name: x + ("norm" in name) for name, x in renamed(folder, "gemma3").items()}
    for layer in range(2):
        expected[f"blk.{layer}.attn_q_norm.weight"] *= (16 / 24) ** 0.5
    assert_same_tensors(tensors, expected, "gemma3", 16)
    settings = {
        "attention.sliding_window": 5,
        "attention.sliding_window_pattern": 2,
        "rope.freq_base": 1000,
        "rope.freq_base_swa": 100,
        "rope.scaling.factor": 8,
    }
    assert {key: keys[f"gemma3.{key}"] for key in settings} == settings


def test_llama_3s_factors_give_the_frequencies_of_transformers(tmp_path):
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    write_gguf(folder := save_tiny(tmp_path / "m", "llama3"), tmp_path / "a.gguf", "float32")
    keys, tensors, _ = read(tmp_path / "a.gguf")
    plain = keys["llama.rope.freq_base"] ** -(np.arange(8) / 8)
    theirs = transformers.AutoModel.from_pretrained(folder).rotary_emb.inv_freq.numpy()
    np.testing.assert_allclose(plain / tensors["rope_freqs.weight"], theirs, rtol=1e-5)


def test_a_window_that_training_never_met_becomes_the_context():
    shape = TransformerConfig(**SHAPE, window=32)
    assert gguf_model(shape, 9, seq_len=32).keys["context_length"] == 32


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"positions": "learned"}, "model.positions is learned"),
        ({"activation": "relu2"}, "model.activation is relu2"),
        ({"logit_cap": 5.0}, "model.logit_cap"),
        ({"window": 31}, "window of 31"),
        ({"qk_norm": True, "bias": True}, "qk_norm and biases"),
        ({"rope_kind": "yarn", "rope_scaling": (2, 1, 16, 32, 1)}, "beta_fast"),
        ({"variant": {"model_type": "gemma4_text"}}, "gemma4_text"),
    ],
)
def test_other_shapes_are_refused(changes, reason):
    with pytest.raises(ConfigError, match=reason):
        gguf_model(TransformerConfig(**SHAPE, **changes), 9, seq_len=32)


@pytest.mark.parametrize("kinds", [[GLOBAL, LOCAL], [LOCAL, LOCAL]])
def test_other_orders_of_gemmas_layers_are_refused(kinds):
    with pytest.raises(ConfigError, match="layer_types"):
        gguf_model(gemma3.FAMILY.read_config(GEMMA3 | {"layer_types": kinds}), 9, seq_len=32)


def keys_of(backend, template=None, **settings):
    tokenizer = Tokenizer(backend.to_str(), settings)
    keys = vocabulary_keys(tokenizer, template, tokenizer.vocab_size)
    return {key.rpartition(".")[2]: value for key, value in keys.items()}


def byte_level(**stages):
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer().to_json())
    for name, stage in stages.items():
        setattr(backend, name, stage)
    return backend


def sentencepiece(merges=(("a", "b"), (MARK, "a"), (MARK, "ab"), (f"{MARK}a", "b"))):
    """As Llama 2's."""
    pieces = [f"{MARK}ab", f"{MARK}a", "ab", "a", "b", MARK]
    texts = ["<s>", "</s>", *pieces, *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {text: id_ for id_, text in enumerate(texts)}
    model = tokenizers.models.BPE(vocabulary, list(merges), byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend(MARK), normalizers.Replace(" ", MARK)]
    )
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return backend


def test_byte_level_rules_are_named():
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words])
    split_as_qwen(qwen := byte_level())
    backends = [byte_level(), byte_level(pre_tokenizer=digits), qwen]
    assert [keys_of(backend)["pre"] for backend in backends] == ["gpt-2", "smollm", "qwen2"]


def test_sentencepiece_scores_follow_the_merges():
    keys = keys_of(sentencepiece())
    scores = dict(zip(keys["tokens"], keys["scores"], strict=True))
    assert scores["ab"] > scores[f"{MARK}a"] > scores[f"{MARK}ab"]
    assert keys["token_type"].count(gguf.TokenType.BYTE) == 256
    assert (keys["model"], keys["add_space_prefix"], keys["bos_token_id"]) == ("llama", True, 0)


def test_a_space_among_characters_is_marked():
    model = tokenizers.models.BPE({" ": 0, "a": 1, "<|endoftext|>": 2}, [])
    keys = keys_of(tokenizers.Tokenizer(model))
    assert (keys["tokens"][:2], keys["add_space_prefix"]) == ([MARK, "a"], False)


@pytest.mark.parametrize(("template", "adds"), [(None, True), ("<s>Q:", True), ("Q:", False)])
def test_the_start_token_is_added_only_if_the_template_has_it(template, adds):
    assert keys_of(sentencepiece(), template)["add_bos_token"] is adds


def test_every_end_token_is_named_or_known():
    (backend := byte_level()).add_special_tokens(["<|im_end|>", "<a>", "<b>", "<c>"])
    keys = keys_of(backend, stop_ids=[257, 258, 259])
    assert [keys[f"{name}_token_id"] for name in ("eos", "eot", "eom")] == [256, 258, 259]
    with pytest.raises(ConfigError, match="run past '<c>'"):
        keys_of(backend, stop_ids=[258, 259, 260])


def test_other_tokenizers_are_refused():
    (stripping := byte_level()).add_tokens([tokenizers.AddedToken("<x>", rstrip=True)])
    refused = {
        "Lowercase": byte_level(normalizer=normalizers.Lowercase()),
        "pre_tokenizer": byte_level(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
        "Whitespace": byte_level(pre_tokenizer=pre_tokenizers.Whitespace()),
        "rstrip": stripping,
        "WordLevel": tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")),
        "no end-of-text": tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])),
        "no merge": sentencepiece([("a", "b"), (MARK, "a"), (MARK, "ab")]),
    }
    for reason, backend in refused.items():
        with pytest.raises(ConfigError, match=reason):
            keys_of(backend)
