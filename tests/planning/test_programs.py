"""Every built-in recipe through XLA's GPU compiler, and what its programs must not do."""

import functools
import json
import math

import jax
import jax.numpy as jnp
import pytest
from PIL import Image

from jaxtrain.models.attention import trial
from jaxtrain.models.attention.kernels import Shape
from jaxtrain.tools.planning.absent import COMPILER_OPTIONS, absent_cards
from jaxtrain.tools.planning.cards import CARDS
from tests.planning import programs
from tests.recipes.vlm.conftest import tiny_vlm  # noqa: F401

pytestmark = programs.needs_compiler

# Widths cost nothing here, and XLA would gather a narrow model's weights all at once.
WIDTH, FF, LAYERS = 2048, 2304, 6
NO_EVALUATION = "data.val_fraction=0"


def model(layers=1):
    return f"model={{d_model: {WIDTH}, num_heads: 16, num_layers: {layers}, d_ff: {FF}}}"


@pytest.fixture
def job(request, inputs, tmp_path):
    """`job(recipe)` gives its arguments. Its batches have many more tokens than it has weights."""

    def pictures():
        for shade in range(30):
            Image.new("L", (16, 16), shade).save(tmp_path / f"{shade}.png")
        rows = ({"image": f"{n % 30}.png", "prefix": str(n), "suffix": "Yes."} for n in range(300))
        (tmp_path / "seen.jsonl").write_text("\n".join(map(json.dumps, rows)))
        source = request.getfixturevalue("tiny_vlm")
        return ["--data", tmp_path / "seen.jsonl", f"model.pretrained={source}"]

    def arguments(recipe, layers=1):
        own = [model(layers), "tokenizer.kind=byte"]
        data = {
            "lm": lambda: [
                "--data",
                inputs / "records.jsonl",
                "data={seq_len: 128, pack: true}",
                *own,
            ],
            "dpo": lambda: ["--data", inputs / "pairs.jsonl", *own],
            "grpo": lambda: [
                *("--data", inputs / "records.jsonl", *own),
                "grpo={rewards: [exact_match], group_size: 2, max_new_tokens: 32, beta: 0.1}",
            ],
            "diffusion": lambda: ["--data", "builtin:shapes", "data.image_size=16", *own],
            "vlm": pictures,
        }
        return [*data[recipe](), f"recipe={recipe}", "data.batch_size=256"]

    return arguments


def assert_sound(card, program):
    assert card["host_waits"] == 0 and card["cudnn_attention"]
    assert programs.is_donated(program)


every_recipe = pytest.mark.parametrize("recipe", ["lm", "dpo", "diffusion", "vlm"])


@pytest.mark.parametrize("recipe", ["lm", "dpo", "grpo", "diffusion", "vlm"])
def test_on_one_card(plan, job, recipe):
    card, program = plan(*job(recipe), "train.accumulation=2", "data.val_fraction=0.1")
    assert_sound(card, program)
    assert 0 < card["eval_bytes"] < card["train_bytes"]
    assert " sort(" not in program.text


@every_recipe
def test_fsdp_scatters_gradients_and_gathers_weights_a_block_at_a_time(plan, job, recipe):
    layers = 1 if recipe == "vlm" else LAYERS  # Its shape is the stored model's.
    card, program = plan(*job(recipe, layers), "mesh.fsdp=8", NO_EVALUATION, devices=8)
    assert_sound(card, program)
    matrix = 32 * 32 if recipe == "vlm" else WIDTH * WIDTH
    scattered = [x for x in programs.collectives(program, "reduce-scatter") if x.size == matrix]
    assert len(scattered) >= 4 * layers
    assert not [x for x in programs.collectives(program, "all-reduce") if x.size == matrix]
    block_bytes = 2 * (4 * WIDTH * WIDTH + 3 * WIDTH * FF)
    # The block that runs and the next: of the model, and in `dpo` of its reference too.
    assert 0 < programs.most_gathered_at_once(program) < (4 if recipe == "dpo" else 2) * block_bytes


@every_recipe
def test_a_tensor_axis_sums_activations_and_gathers_no_block(plan, job, recipe):
    card, program = plan(*job(recipe), "mesh.tensor=2", NO_EVALUATION, devices=8)
    assert_sound(card, program)
    width = 32 if recipe == "vlm" else WIDTH
    summed = programs.collectives(program, "all-reduce")
    assert [x for x in summed if x.shape[-1:] == (width,) and x.size >= 64 * 16 * width]
    halves = [(width, width // 2), (width // 2, width)]
    assert not [x for x in programs.collectives(program, "all-gather") if x.shape in halves]


@pytest.mark.parametrize("recipe", ["lm", "dpo"])
def test_lora_copies_no_frozen_matrix(plan, job, recipe):
    lora = ["model.lora.rank=4", "model.frozen_dtype=bfloat16", "model.remat=true"]
    # XLA merges only products of modest size, as those of a 7B model's single row are.
    card, program = plan(*job(recipe), *lora, "data.batch_size=6", NO_EVALUATION)
    assert card["host_waits"] == 0
    assert not programs.copies_of(program, "bf16", [(WIDTH, WIDTH), (WIDTH, FF)])


def test_long_rows_and_many_logits_need_no_loop_of_unknown_length(plan, inputs):
    sizes = ["data.seq_len=2048", "data.batch_size=4", "model.vocab_size=131072"]
    sizes += ["model={d_model: 64, num_layers: 1}", "train.accumulation=1", NO_EVALUATION]
    card, program = plan("--data", inputs / "tokens.bin", *sizes, card="t4")
    assert (card["precision"], card["cudnn_attention"], card["host_waits"]) == ("float32", False, 0)
    # The loss has 4 chunks. Of 8 blocks of positions, 28 pairs lie below the diagonal.
    turns = sorted(kernel.turns for kernel in programs.kernels(program) if kernel.opcode == "while")
    assert turns == [4, 8, 28, 36]
    passes = [
        kernel
        for kernel in programs.kernels(program)
        if kernel.opcode == "fusion" and any(x.bytes == 4 * 2**28 for x in kernel.operands)
    ]
    # JAX 0.12 wraps a product and the slice that it reads in a fusion too.
    assert sum(not any(x.library_call for x in kernel.called) for kernel in passes) == 2


def test_cudnn_is_asked_for_no_gradient_of_the_mask(plan, job):
    _, program = plan(*job("lm"), "data.seq_len=96", NO_EVALUATION)
    (backward,) = (k for k in programs.kernels(program) if "SoftmaxBackward" in k.library_call)
    assert (256, 1, 96, 96) in [x.results[0].shape for x in backward.operands]
    assert not [array for array in backward.results if array.shape[-2:] == (96, 96)]


@every_recipe
def test_a_deterministic_step_neither_loops_over_rows_nor_sorts_them(plan, job, recipe):
    learned = [] if recipe in ("vlm", "diffusion") else ["model.positions=learned"]
    card, program = plan(*job(recipe), *learned, "train.deterministic=true", NO_EVALUATION)
    assert card["host_waits"] == 0
    assert max(count for _, count in program.executed()) == 1
    assert " sort(" not in program.text


def test_a_kernels_trial_needs_less_memory_than_the_step(plan, inputs):
    sizes = ["data.seq_len=1024", "data.batch_size=16", "model.remat=true", NO_EVALUATION]
    shape = "model={d_model: 768, num_heads: 12, num_layers: 2, d_ff: 3072}"
    card, _ = plan("--data", inputs / "tokens.bin", shape, *sizes)
    call = Shape(16, 1024, 12, 12, 64, "bfloat16")
    with absent_cards(CARDS["h100"], 1) as (device,):
        where = jax.sharding.SingleDeviceSharding(device)
        x = jax.ShapeDtypeStruct((16, 1024, 12, 64), jnp.bfloat16, sharding=where)
        compare = functools.partial(trial._errors, trial.attention, call.causal, None)
        compiled = jax.jit(compare).lower([x] * 4, (x,) * 4).compile(COMPILER_OPTIONS)
    memory = compiled.memory_analysis()
    state = 12 * 2 * (4 * 768**2 + 3 * 768 * 3072)
    assert memory.argument_size_in_bytes == 8 * 2 * math.prod(x.shape)
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < card["train_bytes"] - state
