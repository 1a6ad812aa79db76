"""The memory of one LoRA step on a 7B Llama, by the compiler's analysis. No weight is allocated.

    python -m benchmarks.step_memory [key=value ...]

It compiles the step of `configs/finetune_7b.yaml` on packed rows, for the device at hand.
"""

import argparse
import functools
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from jaxtrain.config.sources import read_settings, resolve
from jaxtrain.core import tuning
from jaxtrain.core.placement import without_text
from jaxtrain.core.step import train_step
from jaxtrain.recipes import assembly
from jaxtrain.recipes.building import make_recipe

CONFIG = Path(__file__).parents[1] / "configs" / "finetune_7b.yaml"
LLAMA_2_7B = (
    *("model.pretrained=null", "model.d_model=4096", "model.num_heads=32", "model.num_layers=32"),
    *("model.d_ff=11008", "model.vocab_size=32000", "model.tie_embeddings=false"),
)
# As it comes, a CPU's compiler drops the barriers that `remat` rests on, and orders the work for
# threads and not for memory.
KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}
ORDER_FOR_MEMORY = "--xla_cpu_enable_concurrency_optimized_scheduler=false"


def analyse(overrides: Sequence[str]) -> dict[str, int]:
    """Bytes: `held` by the state and the batch, and the step's `scratch` on top of those."""
    with tempfile.TemporaryDirectory() as folder:
        record = json.dumps({"prompt": "Say a word.", "completion": "Word."})
        (data := Path(folder, "records.jsonl")).write_text(f"{record}\n" * 4000)
        keys = (*LLAMA_2_7B, "tokenizer.kind=byte", f"run_dir={folder}/run", *overrides)
        config, recipe = make_recipe(resolve(read_settings(str(CONFIG), str(data), keys)))
        batch = without_text(assembly.train_loader(config, recipe).batch(0))
    config = assembly.work_out_schedule(config, 1)
    state = jax.eval_shape(lambda: assembly.initial_state(config, recipe))
    step = functools.partial(
        train_step,
        loss_fn=recipe.loss_fn,
        accumulation=config.train.accumulation or 1,
        compute_dtype=assembly.compute_dtype(config),
    )
    # The program is to be an accelerator's, with its sizes of blocks and chunks.
    with mock.patch.object(tuning, "on_cpu", return_value=False):
        lowered = jax.jit(step, donate_argnums=0).lower(state, batch)
    options = KEEP_BARRIERS if jax.default_backend() == "cpu" else None
    memory: Any = lowered.compile(options).memory_analysis()
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "held": memory.argument_size_in_bytes,
        "scratch": memory.temp_size_in_bytes + new_outputs,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    overrides = parser.parse_args().overrides
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {ORDER_FOR_MEMORY}".strip()

    held, scratch = (size / 1e9 for size in analyse(overrides).values())
    print(f"Weights, optimizer and batch: {held:.2f} GB")
    print(f"Scratch on {jax.devices()[0].device_kind}: {scratch:.2f} GB")
    print(f"In all: {held + scratch:.2f} GB")


if __name__ == "__main__":
    main()
