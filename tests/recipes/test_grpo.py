"""Learning from a reward: against TRL, across kills, meshes and processes, and with bad rewards."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.config.sources import resolve
from jaxtrain.core.model_def import named_leaves
from jaxtrain.recipes.grpo.rewards import group_statistics
from tests.processes import IMPATIENT, launch
from tests.recipes import rewards

OWN = "tests.recipes.rewards"
TINY = [
    *("recipe=grpo", "tokenizer.kind=byte", "model={d_model: 16, num_heads: 2, num_layers: 1}"),
    *("grpo={group_size: 4, max_new_tokens: 4}", f"grpo.rewards=[{OWN}:low_letters]"),
    *("data={batch_size: 8, val_fraction: 0.2}", "optimizer={lr: 0.03, schedule: constant}"),
    *("train={steps: 4, log_every: 1, eval_every: 2, tensorboard: false}", "samples.every=0"),
    "checkpoint.every=2",
]


@pytest.fixture
def data(tmp_path):
    rows = [{"prompt": f"q{n}", "number": n, "label": False} for n in range(40)]
    (file := tmp_path / "asked.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return file


def test_a_run_raises_its_reward_and_shows_what_goes_on(command, logged, data, tmp_path):
    chats = [{"messages": [{"role": "user", "content": f"c{n}"}], "answer": "a"} for n in range(30)]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    own = f"data.tasks.chats={{path: {tmp_path}/chats.json, rewards: [{OWN}:of_a_chat]}}"
    keys = [f"grpo.rewards=[{OWN}:low_letters, {OWN}:odd_only]", "grpo.weights={odd_only: 0.01}"]
    keys += ["train={steps: 60, eval_every: 20}", "checkpoint.every=20", "samples.every=60"]
    said = command("--data", data, *TINY, own, *keys, f"run_dir={(run := tmp_path / 'run')}")
    assert logged(run, "val/reward_low_letters/asked")[60] > 0.6
    assert logged(run, "train/reward_low_letters/asked")[1] < 0.2
    assert not logged(run, "train/reward_low_letters/chats")
    first = {
        name: logged(run, f"train/{name}")[1]
        for name in ("entropy", "cut_share", "no_signal/chats")
    }
    assert first["entropy"] == pytest.approx(np.log(257), abs=0.05)
    assert first["cut_share"] > 0.9 and first["no_signal/chats"] == 1
    assert "Best, with reward" in (run / "samples/step_00000060.txt").read_text()
    everything = said.out + said.err + (run / "metrics.jsonl").read_text()
    assert all(shown in everything for shown in ("with val/reward", "  val/reward ", "  reward "))
    assert not any(word in everything for word in ("verfit", "perplexity", "ppl", "val/loss"))

    assert command("generate", run, "--prompt", "q1").out.startswith("q1")
    results = json.loads(command("eval", run, "--json", "--checkpoint", 60).out)
    assert results["val/reward"] == pytest.approx(logged(run, "val/reward")[60])
    command("export", run, "--out", tmp_path / "out")


def test_a_killed_run_and_other_meshes_have_the_same_rollouts(
    command, logged, data, tmp_path, monkeypatch
):
    keys = ["--data", str(data), *TINY, "grpo.beta=0.1", "model.lora.rank=2"]
    keys += ["callbacks=[{target: 'tests.cli.peers:SignalLastProcess'}]"]

    def rollouts(name):
        return list(map(json.loads, (tmp_path / f"{name}.log").read_text().splitlines()))

    for name, more in {"whole": "train.accumulation=1", "split": "train.accumulation=2"}.items():
        monkeypatch.setenv("ROLLOUTS", str(tmp_path / f"{name}.log"))
        command(*keys, more, f"mesh.data={1 + (name == 'split')}", f"run_dir={tmp_path / name}")
    assert rollouts("split") == rollouts("whole")
    monkeypatch.delenv("ROLLOUTS")

    pair = "jaxtrain.main", *keys, "mesh.fsdp=4"
    assert launch(*pair, f"run_dir={tmp_path / 'pair'}")[0] == [0, 0]
    killed = *pair, f"run_dir={tmp_path / 'killed'}"
    assert launch(*killed, SIGNAL_AT="SIGKILL:3", **IMPATIENT)[0][1] == -9
    assert launch(*killed)[0] == [0, 0]
    for key in ("train/loss", "train/reward", "train/kl", "train/grad_norm", "val/reward"):
        expected = logged(tmp_path / "whole", key)
        assert logged(tmp_path / "killed", key) == logged(tmp_path / "pair", key)
        for name in ("split", "pair"):
            assert logged(tmp_path / name, key) == pytest.approx(expected, abs=1e-5)
    assert (
        logged(tmp_path / "whole", "train/kl")[1] == 0 < logged(tmp_path / "whole", "train/kl")[4]
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "asked.jsonl line 6, raised ZeroDivisionError"),
        ("nan", "asked.jsonl line 6, gave nan"),
        ("count", "gave 1 value(s) for 160"),
    ],
)
def test_a_bad_reward_ends_the_run_saved(command, data, tmp_path, monkeypatch, fault, message):
    monkeypatch.setenv("FAULT", fault)
    keys = f"grpo.rewards=[{OWN}:faulty]", "data={batch_size: 40, val_fraction: 0}"
    said = command("--data", data, *TINY, *keys, f"run_dir={tmp_path / 'run'}", status=2).err
    assert f"The reward {OWN}:faulty, on" in said and message in said
    assert (tmp_path / "run/checkpoints/1").is_dir()


def test_a_bad_reward_on_one_process_ends_both_saved(data, tmp_path):
    keys = f"grpo.rewards=[{OWN}:faulty]", "data={batch_size: 40, val_fraction: 0}"
    job = "jaxtrain.main", "--data", data, *TINY, *keys, f"run_dir={tmp_path / 'run'}"
    statuses, outputs = launch(*job, FAULT="nan")
    assert statuses == [2, 2] and all("asked.jsonl line 6, gave nan" in said for said in outputs)
    assert (tmp_path / "run/checkpoints/1").is_dir()


def test_a_reward_that_needs_a_missing_field_is_told_the_fields(command, data, tmp_path):
    keys = f"grpo.rewards=[{OWN}:of_a_chat]", f"run_dir={tmp_path / 'run'}"
    said = command("--data", data, *TINY, *keys, status=2).err
    assert "of_a_chat: missing a required argument: 'answer'" in said and "number, label" in said


def test_a_records_own_prompt_is_asked_and_a_built_in_score_needs_its_answer(tmp_path):
    def records(rows):
        (file := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows * 8)))
        keys = {"data": {"tasks": {"t": {"path": str(file)}}, "val_fraction": 0}}
        keys |= {"tokenizer": {"kind": "byte"}, "grpo": {"rewards": ["final_number"]}}
        recipe = jaxtrain.grpo_recipe(resolve(keys | {"run_dir": str(tmp_path / "run")}))
        return recipe.sample_fn.rewards, [json.loads(recipe.tasks["t"][0]["record"])] * 2

    chat = [{"role": "system", "content": "Think."}, {"role": "user", "content": "1 + 2?"}]
    for row in (
        {"prompt": "1 + 2?", "answer": 3},
        {"question": "x", "answer": "3", "prompt": chat},
    ):
        reward, twice = records([row])
        assert twice[0]["prompt"] == row["prompt"]
        assert reward(twice, completions=["It is 3.", "4"]).tolist() == [[1], [0]]
    with pytest.raises(jaxtrain.ConfigError, match="final_number needs true answers"):
        records([{"prompt": "1 + 2?", "solution": 3}])
    with pytest.raises(jaxtrain.DataError, match="'choices', which its prompt would lack"):
        records([{"question": "Which?", "choices": "A cat, or a dog"}])


@given(st.floats(-1e6, 1e6), st.integers(2, 33))
def test_equal_rewards_give_no_advantage(reward, size):
    totals = np.array([[reward] * size, [np.nan] * size, [reward] + [np.nan] * (size - 1)])
    advantages, spread = group_statistics(totals)
    assert not advantages.any() and not spread.any()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tiny Mistral whose own settings would make its answers nearly greedy."""
    transformers = pytest.importorskip("transformers")
    from tests.families import save_random

    folder = save_random(tmp_path_factory.mktemp("base"), "mistral")
    ends = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **ends)
    tokenizer.add_tokens([f"<{n}>" for n in range(7)])  # TRL would sample ids that have no text.
    tokenizer.save_pretrained(folder)
    settings = {"do_sample": True, "top_k": 1, "temperature": 0.01, "eos_token_id": 256}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_a_reward_gets_no_special_token_as_in_trl(command, base, data, tmp_path, monkeypatch):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    special = [f"<{n}>" for n in range(7)]
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    tokenizer.save_pretrained(folder := shutil.copytree(base, tmp_path / "base"))
    calls = []

    def note(completions, completion_ids):
        calls.extend(zip(completions, completion_ids, strict=True))
        return [0] * len(completions)

    monkeypatch.setattr(rewards, "note", note, raising=False)
    keys = [key for key in TINY if not key.startswith(("model=", "tokenizer"))]
    keys += [f"model.pretrained={folder}", f"grpo.rewards=[{OWN}:note]", "train.steps=1"]
    command("--data", data, *keys, f"run_dir={tmp_path / 'run'}")
    assert any(max(ids) > 256 for _, ids in calls)
    for text, ids in calls:
        assert text == tokenizer.decode(ids, skip_special_tokens=True).replace("\ufffd", "")


def test_a_4_bit_base_learns_and_nothing_compiles_twice(command, logged, base, data, tmp_path):
    keys = [key for key in TINY if not key.startswith(("model=", "tokenizer"))]
    keys += [f"model={{pretrained: {base}, lora: {{rank: 2}}, frozen_dtype: nf4}}", "grpo.beta=0.1"]
    from jaxtrain.models.lm import cached, generate

    before = cached.prefill._cache_size(), generate._write._cache_size()
    command("--data", data, *keys, f"run_dir={(run := tmp_path / 'run')}")
    assert (
        cached.prefill._cache_size() - before[0],
        generate._write._cache_size() - before[1],
    ) == (1, 1)
    assert logged(run, "train/no_signal")[1] < 1 and logged(run, "train/kl")[4] > 0


@pytest.mark.parametrize("beta", [0, 0.3])
def test_the_loss_and_gradients_are_trls_on_its_rollouts(base, data, tmp_path, beta):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import torch

    rows = [{"prompt": f"q{n}", "number": n} for n in (1, 22, 333)]
    sizes = {"per_device_train_batch_size": 12, "num_generations": 4, "max_completion_length": 7}
    plain = {"bf16": False, "gradient_checkpointing": False, "report_to": "none", "use_cpu": True}
    shutil.copytree(base, folder := tmp_path / "base", ignore=lambda *_: ["generation_config.json"])
    trainer = trl.GRPOTrainer(
        str(folder),
        [rewards.odd_only],
        trl.GRPOConfig(tmp_path / "trl", beta=beta, temperature=0.8, **sizes, **plain),
        datasets.Dataset.from_list(rows),
    )
    torch.manual_seed(0)
    for parameter in trainer.model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    trainer.model.save_pretrained(tmp_path / "moved")
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    found = trainer._generate_and_score_completions([dict(row) for row in rows for _ in range(4)])
    found["completion_mask"][::3, 4:] = 0  # As if some had ended.
    found["num_items_in_batch"] = found["completion_mask"].sum()
    (expected := trainer._compute_loss(trainer.model, found)).backward()

    grpo = {"rewards": [f"{OWN}:odd_only"], "beta": beta, "temperature": 0.8, "max_new_tokens": 7}
    settings = {"data": {"tasks": {"t": {"path": str(data)}}}, "model": {"pretrained": str(base)}}
    recipe = jaxtrain.grpo_recipe(
        resolve(settings | {"grpo": grpo, "run_dir": str(tmp_path / "r")})
    )
    model = jaxtrain.load(tmp_path / "moved")
    first = named_leaves(nnx.to_pure_dict(nnx.state(jaxtrain.load(base))))
    model.reference = nnx.Dict({name.replace("/", "."): nnx.Param(x) for name, x in first.items()})
    prompts = [
        ids[mask > 0].tolist()
        for ids, mask in zip(found["prompt_ids"], found["prompt_mask"], strict=True)
    ][::4]
    texts = trainer.processing_class.batch_decode(found["completion_ids"], skip_special_tokens=True)
    totals = np.array([len(text) if n // 4 != 1 else np.nan for n, text in enumerate(texts)])
    advantages, _ = group_statistics(totals.reshape(3, 4))
    np.testing.assert_allclose(advantages.ravel(), found["advantages"], atol=1e-4)
    batch = {
        "prompt": np.array([ids + [0] * (8 - len(ids)) for ids in prompts]),
        "prompt_length": np.array(list(map(len, prompts))),
        "answers": found["completion_ids"].numpy().reshape(3, 4, 7),
        "mask": found["completion_mask"].numpy().reshape(3, 4, 7) > 0,
        "advantages": advantages,
        "figures": np.zeros((3, 6, 2)),
    }

    def mean(model):
        loss = recipe.loss_fn(model, batch, None)
        return loss.total.sum() / loss.weight.sum()

    loss, gradients = jax.jit(jax.value_and_grad(mean))(model)
    assert loss == pytest.approx(expected.item(), abs=1e-5) and abs(loss) > 1e-3
    gradients = named_leaves(nnx.to_pure_dict(nnx.state(gradients)))
    tensors = jaxtrain.open_source(base).family.tensors(first)
    for name, parameter in trainer.model.named_parameters():
        [path], transposed = tensors[name]
        ours = gradients[path].T if transposed else gradients[path]
        np.testing.assert_allclose(ours, parameter.grad, atol=1e-5, err_msg=name)
