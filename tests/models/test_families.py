"""Mistral, Gemma and Qwen3.5 against `transformers`, on rows longer than a window or a chunk."""

import functools
import json

import jax
import numpy as np
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.core.model_def import named_leaves
from jaxtrain.models.lora import linear_layers
from jaxtrain.pretrained import hub
from jaxtrain.pretrained.towers import text_name
from tests.families import MODELS, TEXT_ONLY, save_random

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 72))
BATCH = {"inputs": TOKENS[:, :-1], "targets": TOKENS[:, 1:], "mask": TOKENS[:, 1:] > 9}
logits_of = jax.jit(lambda model, tokens, **options: model(tokens, **options))


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: save_random(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def model_of(folder_of):
    return functools.cache(lambda name: jaxtrain.load(folder_of(name)))


def theirs(folder):
    has_tower = "text_config" in hub.read_json(folder / "config.json")
    kind = "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
    model, report = getattr(transformers, kind).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def their_logits(model):
    return model.eval()(input_ids=torch.tensor(TOKENS)).logits.detach().numpy()


@pytest.mark.parametrize("name", MODELS)
def test_logits_agree(folder_of, model_of, name):
    expected = their_logits(theirs(folder_of(name)))
    np.testing.assert_allclose(logits_of(model_of(name), TOKENS), expected, atol=1e-4)
    listed = jaxtrain.open_source(folder_of(name)).architecture.linear_layers()
    assert sorted(listed) == sorted(linear_layers(model_of(name)))


@pytest.mark.parametrize("name", TEXT_ONLY)
def test_gradients_agree(folder_of, model_of, name):
    def mean(model):
        loss = jaxtrain.language_model_loss(model, BATCH, None)
        return loss.fused_total / loss.weight.sum()

    found = named_leaves(nnx.to_pure_dict(nnx.state(jax.jit(jax.grad(mean))(model_of(name)))))
    other = theirs(folder_of(name))
    logits = other(torch.tensor(BATCH["inputs"])).logits[torch.tensor(BATCH["mask"])]
    targets = torch.tensor(BATCH["targets"][BATCH["mask"]])
    torch.nn.functional.cross_entropy(logits, targets).backward()
    tensors = jaxtrain.open_source(folder_of(name)).family.tensors(found)
    for own, parameter in other.named_parameters():
        [path], transposed = tensors[text_name(own)]
        ours, expected = found[path].T if transposed else found[path], parameter.grad.numpy()
        assert np.abs(ours - expected).max() < 1e-4 * min(1, 10 * np.abs(expected).max()), own


@pytest.mark.parametrize("name", TEXT_ONLY)
def test_cached_generation_gives_the_greedy_text(folder_of, model_of, name):
    prompts, other = [TOKENS[0, :2], TOKENS[1, :11]], theirs(folder_of(name))
    options = {"max_new_tokens": 12, "temperature": 0, "key": jax.random.key(0)}
    found = np.stack(list(jaxtrain.generate(model_of(name), prompts, **options)), axis=1)
    for prompt, answer in zip(prompts, found, strict=True):
        given = torch.tensor(prompt[None])
        expected = other.generate(given, max_new_tokens=12, do_sample=False, eos_token_id=[-1])
        assert answer.tolist() == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", TEXT_ONLY)
def test_a_packed_record_has_the_logits_that_it_has_alone(model_of, name):
    lengths, model = [7, 2, 59, 4], model_of(name)
    segments = np.tile(np.repeat([1, 2, 3, 0], lengths), (2, 1))
    positions = np.tile(np.concatenate([np.arange(n) for n in lengths]), (2, 1))
    packed = logits_of(model, TOKENS, segment_ids=segments, positions=positions)
    for start, length in zip(np.cumsum([0, *lengths]), lengths, strict=False):
        alone = logits_of(model, np.roll(TOKENS, -start, axis=1))[:, :length]
        np.testing.assert_allclose(packed[:, start : start + length], alone, atol=1e-4)


@pytest.mark.parametrize("name", TEXT_ONLY)
def test_a_group_has_the_log_probabilities_that_it_was_sampled_with(model_of, name):
    prompts, how = [TOKENS[0, :3], TOKENS[1, :11]], {"temperature": 0.7, "vocab_limit": 200}
    options = {"max_new_tokens": 9, "repeats": 3, "pad_to": 16, "logprobs": True, **how}
    written = jaxtrain.generate(model_of(name), prompts, key=jax.random.key(0), **options)
    answers, _, sampled = zip(*written.completions(), strict=True)
    batch = {"prompt": TOKENS[:, :16], "prompt_length": np.array([3, 11])}
    batch["answers"] = np.reshape(answers, (2, 3, 9))
    found, _ = jax.jit(functools.partial(jaxtrain.token_logprobs, **how))(model_of(name), batch)
    np.testing.assert_allclose(found.reshape(6, 9), sampled, atol=2e-4)


@pytest.fixture
def train(command, tmp_path):
    sums = [{"prompt": f"{n} + {n}", "chosen": str(2 * n), "rejected": "no idea"} for n in range(8)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in sums))

    def run(base, *settings):
        quiet = "train={steps: 2, tensorboard: false, log_every: 1}", "samples.every=0"
        data = "data={batch_size: 4, val_fraction: 0}", "--data", tmp_path / "a.jsonl"
        where = f"model.pretrained={base}", f"run_dir={tmp_path / 'run'}"
        return command(*where, *quiet, *data, "optimizer={lr: 0.01, schedule: constant}", *settings)

    return run


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("mistral", []),
        ("gemma3_tower", ["model.lora.dropout=0.1"]),
        ("gemma4", ["recipe=dpo", "model.remat=true"]),
        (
            "qwen3_5_tower",
            ["recipe=dpo", "model.lora.dropout=0.1", "mesh={data: 1, fsdp: 2, tensor: 2}"],
        ),
    ],
)
def test_a_tuned_export_and_its_adapter_agree_again(
    command, train, logged, folder_of, tmp_path, name, keys
):
    base, run, whole, adapter = folder_of(name), *(tmp_path / x for x in ("run", "all", "lora"))
    said = train(base, "model.lora.rank=2", *keys).err
    assert ("Only the language model is used" in said) == name.endswith("_tower")
    if "recipe=dpo" in keys:
        assert logged(run, "train/loss")[1] == pytest.approx(np.log(2), abs=1e-5)
    tuned = logits_of(jaxtrain.load(run), TOKENS)
    assert np.abs(tuned - their_logits(theirs(base))).max() > 0.01
    command("export", run, "--out", whole)
    command("export", run, "--out", adapter, "--adapter")
    assert hub.read_json(whole / "config.json")["model_type"].startswith(
        name.removesuffix("_tower")
    )
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    for found in (their_logits(theirs(whole)), their_logits(opened)):
        np.testing.assert_allclose(found, tuned, atol=1e-4)
    np.testing.assert_allclose(logits_of(jaxtrain.load(adapter), TOKENS), tuned, atol=1e-4)


def test_a_whole_model_trains_in_bfloat16_resumes_and_keeps_its_fixed_scales(
    command, train, folder_of, model_of, tmp_path
):
    keys = "train.precision=bfloat16", "optimizer={weight_decay: 0.5, decay_on: all}"
    train(folder_of("gemma4"), *keys)
    train(folder_of("gemma4"), *keys, "train.steps=3")
    tuned, before = jaxtrain.load(tmp_path / "run").blocks[0], model_of("gemma4").blocks[0]
    assert tuned.output_scale.weight[...] == before.output_scale.weight[...]
    assert (tuned.input_gate.kernel[...] != before.input_gate.kernel[...]).all()


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_the_sides_of_a_pair_do_not_see_each_other(model_of, tmp_path, name):
    pair = {"prompt": "A prompt of some length: ", "chosen": "this answer", "rejected": "that"}
    (tmp_path / "a.jsonl").write_text(json.dumps(pair))
    data = {"tasks": {"t": {"path": str(tmp_path / "a.jsonl")}}, "val_fraction": 0, "batch_size": 1}
    config = jaxtrain.Config.model_validate({"data": data, "tokenizer": {"kind": "byte"}})
    row = jaxtrain.prepare(config, layout="paired").tasks["t"][0]
    found = jax.jit(jaxtrain.answer_logprobs)(model_of(name), jax.tree.map(lambda x: x[None], row))
    logs = np.asarray(jax.nn.log_softmax(logits_of(model_of(name), row["inputs"])))
    alone = np.take_along_axis(logs, row["targets"][..., None], 2)[..., 0].sum(1, where=row["mask"])
    np.testing.assert_allclose(found[0], alone, atol=1e-3)


def test_a_variant_is_built_by_its_family_alone(model_of):
    with pytest.raises(jaxtrain.ConfigError, match=r"model\.variant"):
        jaxtrain.Transformer(model_of("gemma3").config, jax.random.key(0))


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"hidden_size": "64"}, "hidden_size"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"rope_parameters": {"rope_theta": "1e4"}}, "rope_parameters.rope_theta"),
    ],
)
def test_a_quoted_value_in_a_config_is_refused_by_its_key(tmp_path, change, key):
    file = save_random(tmp_path, "mistral") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(jaxtrain.ConfigError, match=f"has {key} as the text"):
        jaxtrain.load(tmp_path)
