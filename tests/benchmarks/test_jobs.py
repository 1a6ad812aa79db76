"""For each kind of config, PyTorch's side must follow the real run from the exported job."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.tools.benchmark.workload import Workload

torch = pytest.importorskip("torch")
pytest.importorskip("peft")

from examples import own_torch_model  # noqa: E402
from jaxtrain.tools.benchmark import denoising, job  # noqa: E402
from jaxtrain.tools.benchmark.pytorch import side  # noqa: E402

STEPS = 4
TINY = ("model.d_model=16", "model.num_heads=2", "model.num_layers=1", "data.batch_size=4")
GPT2 = "model={positions: learned, norm: layernorm, activation: gelu, bias: true}"
OWN = (GPT2, "model.tie_embeddings=false")


class Exporter(jaxtrain.Callback):
    """For diffusion, it also notes the losses of the benchmark's check."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def on_train_begin(self, trainer):
        batches = job.export(trainer, self.folder)
        if "noisy" in batches[0]:
            step, losses = denoising.check_step(trainer), []
            state = jax.tree.map(lambda x: x.copy(), trainer.state)
            for batch in batches:
                state, metrics = step(state, batch)
                losses.append(float(metrics["loss"]))
            (self.folder / "losses.json").write_text(json.dumps(losses))
            raise jaxtrain.JaxtrainError("checked")


@pytest.fixture
def export(command, tmp_path):
    sizes = np.random.default_rng(0).integers(1, 9, (60, 2))
    records = [json.dumps({"prompt": "ab" * a, "completion": "cde"[a % 3] * b}) for a, b in sizes]
    (data := tmp_path / "records.jsonl").write_text("\n".join(records))
    text = ("--data", data, "tokenizer.kind=byte", "data.seq_len=48", "model.init_std=0.3")

    def run(*overrides, on=text, status=0, **options):
        workload = Workload("", turn=1, rounds=1, check_steps=STEPS - 2, **options)
        given = dataclasses.asdict(workload) | {"cores": 1, "dropout": 0}
        (tmp_path / "job.json").write_text(json.dumps(given))
        return command(
            *(*on, *TINY, f"run_dir={tmp_path}/run", "data.val_fraction=0", "samples.every=0"),
            *("optimizer={schedule: constant, lr: 0.02}", f"train.steps={STEPS}"),
            *("train={log_every: 1, tensorboard: false}", "mesh.data=1", *overrides),
            f"callbacks=[{{target: '{__name__}:Exporter', folder: '{tmp_path}'}}]",
            status=status,
        )

    return run


def read_job(folder):
    return json.loads((folder / "job.json").read_text())


def pytorch_losses(folder, **changes):
    settings = read_job(folder) | changes
    step = side.build_step(settings, folder, "eager")
    return [float(step(batch)) for batch in side.read_batches(settings, folder)]


@pytest.mark.parametrize(
    ("library", "overrides"),
    [
        ("transformers with PEFT", ["model.lora={rank: 2}"]),
        ("transformers", ["optimizer.name=muon", "model.qk_norm=true", "train.accumulation=2"]),
        ("transformers", [GPT2, "optimizer={name: sgd, momentum: 0.9, decay_on: all}"]),
        ("written by hand", [GPT2, "optimizer.name=muon"]),
        ("written by hand", ["model.freeze=[embed_tokens, blocks/0/k]", "model.num_kv_heads=1"]),
        ("written by hand", ["model.lora={rank: 2, targets: [q, up]}", "tokenizer.add=[ab]"]),
    ],
)
def test_pytorch_follows_a_run_on_packed_and_on_padded_rows(
    library, overrides, export, logged, tmp_path
):
    export(*overrides)
    ours, settings = list(logged(tmp_path / "run", "train/loss").values()), read_job(tmp_path)
    assert settings["library"] == library
    packed = list(side.read_batches(settings, tmp_path))
    padded = list(side.read_batches(settings | {"padded": True}, tmp_path))
    assert len(padded[0]["inputs"]) == packed[0]["segment_ids"].max(1).sum() > 4
    assert [batch["mask"].sum() for batch in padded] == settings["targets"]
    for is_padded in (False, True):
        np.testing.assert_allclose(pytorch_losses(tmp_path, padded=is_padded), ours, rtol=1e-4)


def test_pytorch_follows_diffusion_on_pictures_with_a_text_encoder(export, tmp_path):
    pictures = ("--data", "builtin:shapes", "recipe=diffusion", "data.image_size=8")
    result = export("diffusion.prediction=v", "optimizer.name=muon", on=pictures, status=1)
    assert "checked" in result.err
    ours = json.loads((tmp_path / "losses.json").read_text())
    np.testing.assert_allclose(pytorch_losses(tmp_path), ours, rtol=1e-4)

    # With v as the target, `alpha * noisy - sigma * target` is the clean picture: whole levels.
    batch = next(side.read_batches(read_job(tmp_path), tmp_path))
    alpha, sigma = jaxtrain.cosine_noise_schedule(batch["t"][:, None, None, None])
    levels = np.asarray(alpha * batch["noisy"] - sigma * batch["target"] + 1) * 127.5
    np.testing.assert_allclose(levels, levels.round().clip(0, 255), atol=1e-2)


def test_a_users_model_gives_its_weights_and_follows_the_run(export, logged, tmp_path):
    export(*OWN, "optimizer.name=muon", torch="examples.own_torch_model:make")
    ours = list(logged(tmp_path / "run", "train/loss").values())
    np.testing.assert_allclose(pytorch_losses(tmp_path), ours, rtol=1e-4)


def unnamed(config):
    return own_torch_model.make(config)[0]


def no_model():
    return {}


@pytest.mark.parametrize(
    ("target", "override", "status", "message"),
    [
        ("examples.own_torch_model:make", "model.activation=relu2", 1, "The outputs differ"),
        ("examples.own_torch_model:make", "model.d_ff=24", 2, "up.weight is [64, 16] and should"),
        (f"{__name__}:unnamed", "seed=0", 2, "return (model, rename)"),
        (f"{__name__}:no_model", "seed=0", 2, "returned a dict"),
    ],
)
def test_a_users_model_that_differs_is_refused(target, override, status, message, export):
    assert message in export(*OWN, override, torch=target, status=status).err


def test_a_recipe_with_no_pytorch_side_is_refused(export, tmp_path):
    pairs = [json.dumps({"prompt": f"{n}", "chosen": "a", "rejected": "b"}) for n in range(8)]
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(pairs))
    on = ("--data", data, "recipe=dpo", "tokenizer.kind=byte")
    assert "has no PyTorch side" in export(on=on, status=2).err
