"""The pairs that `recipe: dpo` reads, and its loss against PyTorch."""

import copy
import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.config.sources import resolve
from jaxtrain.core.model_def import named_leaves
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.data.records.pairs import PairReader
from jaxtrain.data.records.shapes import RecordReader
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.recipes.building import make_recipe

TINY = "model={d_model: 8, num_heads: 1, num_layers: 1, d_ff: 8}"
PAIRS = [
    {"prompt": "2 + 2", "chosen": "four", "rejected": "5"},
    {"prompt": "The sky is ", "chosen": "blue", "rejected": "a kind of cheese"},
    {"prompt": "Hi", "chosen": "Hello", "rejected": "Hell"},
]


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


@pytest.fixture
def inspect(command, tmp_path):
    (file := tmp_path / "tokenizer.json").write_text(byte_tokenizer().to_json(), encoding="utf-8")

    def run(rows, *settings, status=0):
        task = f"data.tasks.t.path={write(tmp_path / 'pairs.jsonl', rows)}"
        usual = ["recipe=dpo", TINY, f"tokenizer.path={file}", "mesh.data=1"]
        usual += ["data={batch_size: 1, val_fraction: 0}"]
        return command("inspect", "--json", task, *usual, *settings, status=status)

    return run


@pytest.mark.parametrize("lora", [False, True])
def test_the_loss_and_its_gradients_are_pytorchs(tmp_path, lora):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    shape = transformers.LlamaConfig(
        vocab_size=264, num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    tokenizer = byte_tokenizer()
    shape.eos_token_id = tokenizer.eot_id
    theirs = transformers.LlamaForCausalLM(shape)
    theirs.save_pretrained(source := tmp_path / "base")
    (source / "tokenizer.json").write_text(tokenizer.to_json(), encoding="utf-8")
    if lora:  # Adapters that have learned already are part of the reference.
        adapters = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        theirs = peft.get_peft_model(theirs.from_pretrained(source), adapters)
        theirs.save_pretrained(source := tmp_path / "adapter")

    reference, likelihoods = copy.deepcopy(theirs), {}
    trained = {name: x for name, x in theirs.named_parameters() if x.requires_grad}
    for parameter in trained.values():
        parameter.data *= 1.05
    for model in (theirs, reference):
        sums = []
        for pair in PAIRS:
            prompt = tokenizer.encode(pair["prompt"] + "\n" * (pair["prompt"][-1] != " "))
            for answer in (pair["chosen"], pair["rejected"]):
                ids = torch.tensor([*prompt, *tokenizer.encode(answer), tokenizer.eot_id])
                logs = model(ids[None, :-1]).logits[0].log_softmax(-1)
                sums.append(logs.gather(1, ids[1:, None])[len(prompt) - 1 :].sum())
        likelihoods[model] = torch.stack(sums).reshape(-1, 2)
    rewards = 0.3 * (likelihoods[theirs] - likelihoods[reference].detach())
    margin = rewards[:, 0] - rewards[:, 1]
    loss = -torch.nn.functional.logsigmoid(margin).mean()
    loss.backward()

    data = {"tasks": {"t": {"path": write(tmp_path / "p.jsonl", PAIRS)}}, "val_fraction": 0}
    keys = {"recipe": "dpo", "dpo": {"beta": 0.3}, "model": {"pretrained": str(source)}}
    _, recipe = make_recipe(resolve(keys | {"data": data, "run_dir": str(tmp_path / "run")}))
    model = jax.jit(recipe.init_model)(jax.random.key(0))
    state = jaxtrain.TrainState.create(model, optax.identity(), trainable=recipe.trainable)
    state = recipe.pretrained_fn(state, str(source))
    state = state.replace(params=optax.tree.scale(1.05, state.params))
    batch = next(jaxtrain.TaskLoader(recipe.tasks, 4).sweep())  # One row is padding.
    grads, _, metrics = jax.jit(
        lambda state: jaxtrain.compute_gradients(state, batch, loss_fn=recipe.loss_fn)
    )(state)

    expected = {
        "loss": loss,
        "margin": margin,
        "accuracy": margin > 0,
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
        "chosen_likelier": likelihoods[theirs][:, 0] > likelihoods[theirs][:, 1],
        "chosen_likelier_at_start": likelihoods[reference][:, 0] > likelihoods[reference][:, 1],
    }
    assert margin.abs().min() > 1e-3
    for name, value in expected.items():
        assert float(metrics[name]) == pytest.approx(value.float().mean().item(), abs=2e-5), name
    ours = named_leaves(grads)
    assert len(ours) == len(trained)
    for name, parameter in trained.items():
        found, wanted = ours[our_name(name)], parameter.grad.numpy()
        np.testing.assert_allclose(found if "embed" in name else found.T, wanted, 1e-3, 2e-5)
    # Only what is trained is held twice.
    copies = jax.tree.leaves(nnx.state(state.model.reference))
    assert sum(x.size for x in copies) == sum(x.numel() for x in trained.values())


def our_name(name):
    for theirs, ours in {
        "base_model.model.": "",
        "model.embed_tokens.weight": "embed_tokens",
        "model.norm.weight": "final_norm.scale",
        "lm_head": "head",
        "model.layers": "blocks",
        "input_layernorm.weight": "attention_norm.scale",
        "post_attention_layernorm.weight": "mlp_norm.scale",
        "self_attn.": "",
        "mlp.": "",
        "o_proj": "out",
        "_proj": "",
        "lora_A.default.weight": "lora_a",
        "lora_B.default.weight": "lora_b",
        "weight": "kernel",
    }.items():
        name = name.replace(theirs, ours)
    return name.replace(".", "/")


@given(st.integers(0, 2), st.integers(0, 2), st.integers(0, 2), st.booleans())
def test_chats_are_scored_from_where_they_part(shared, more, other_more, with_messages):
    start = ["q", "a"] * shared + ["q"]
    row = {
        "chosen": chat(*start, "good", *["r", "b"] * more),
        "rejected": chat(*start, "bad", *["r", "b"] * other_more),
    }
    if with_messages and not more + other_more:  # As in UltraFeedback.
        row["messages"] = row["chosen"]
    reading = PairReader.of(RecordReader.create()).read(row)
    assert not reading.unused
    for record, side in zip(reading.record.sides, ("chosen", "rejected"), strict=True):
        assert record.messages == row[side]
        assert record.scored == [n >= len(start) and n % 2 == 1 for n in range(len(row[side]))]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "q", "completion": "a"}, "is no pair"),
        ({"prompt": "q", "chosen": "a"}, "is no pair"),
        ({"messages": chat("q", "a")}, "no 'rejected' answer"),
        ({"chosen": chat("q", "a"), "rejected": chat("r", "a")}, "part at turn 1"),
        ({"prompt": "q", "chosen": "a", "rejected": chat("q", "b")[1:]}, "in one form"),
    ],
)
def test_what_is_no_pair_is_refused(row, problem):
    with pytest.raises(BadRecord, match=problem):
        PairReader.of(RecordReader.create()).read(row)


def test_long_and_equal_pairs_are_counted_and_an_example_is_shown(inspect):
    rows = [
        {"chosen": "Sky is blue", "rejected": "Sky is red"},
        *[{"prompt": "q", "chosen": "same", "rejected": "same"}] * 2,
        {"prompt": "q", "chosen": "a", "rejected": "b" * 11},
    ]
    result = inspect(rows, "data.seq_len=11")
    task = json.loads(result.out)["tasks"]["t"]
    assert (task["rows"], task["left_out"]) == (1, {"equal answers": 2, "too long": 1})
    assert [(piece["text"], piece["scored"]) for piece in task["rejected"]] == [
        ("Sky is ", False),
        ("red<|endoftext|>", True),
    ]
    assert "'equal answers' (2), 'too long' (1). The longest needs data.seq_len=13" in result.err
    assert "Unused" not in result.err
    assert "Raise data.seq_len" in inspect(rows, "data.seq_len=10", status=2).err


def test_fields_name_the_answers_and_keys_without_meaning_are_refused(inspect):
    rows = [{"ask": "q", "good": "a", "bad": "b"}]
    assert "line 1 is no pair" in inspect(rows, status=2).err
    fields = "data.tasks.t.fields={prompt: ask, chosen: good, rejected: bad}"
    assert json.loads(inspect(rows, fields).out)["tasks"]["t"]["rejected"][1]["text"][0] == "b"
    assert "Leave data.pack out" in inspect(rows, fields, "data.pack=true", status=2).err


def test_the_lm_recipe_points_here(inspect):
    told = inspect(PAIRS, "recipe=lm", "dpo.beta=1").err
    assert "set recipe=dpo" in told and "no effect: dpo.beta" in told
