"""`jax_side MODE FOLDER CHECKOUT ARGUMENTS` is `jaxtrain train ARGUMENTS` with one more callback.

jaxtrain is imported from the folder CHECKOUT. `trainer` and `baseline` let the real loop run, and
only hold it up between turns. `bare` leaves the loop at its start, and calls the compiled step
itself. `export` writes the job to FOLDER for PyTorch; `check` then trains with nothing random.
`adapters` is `trainer`, after the recipe has exported its first adapters to FOLDER/adapter.
"""

import itertools
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.versus_torch import turns

if __name__ == "__main__":  # The callback's module is imported later, once JAX is set up.
    mode, folder, checkout, *arguments = sys.argv[1:]
    sys.path.insert(0, checkout)
    from jaxtrain.main import main

    target = f"target: '{__package__}.jax_side:take_turns'"
    own = f"mode: {mode}, folder: '{folder}', replies: {turns.keep_stdout_for_replies()}"
    sys.exit(main([*arguments, f"callbacks=[{{{target}, {own}}}]"]))


def take_turns(mode: str, folder: str, replies: int) -> Any:
    """The callback."""
    import jax

    import jaxtrain

    def product() -> Callable[[], Any]:
        dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
        size = json.loads(Path(folder, "job.json").read_text())["product_size"]
        x = jax.random.normal(jax.random.key(0), (size, size), dtype)
        return lambda: (x @ x).block_until_ready()

    latest: dict[str, Any] = {"loss": float("nan")}
    server = turns.serve(
        replies,
        lambda: float(jax.block_until_ready(latest)["loss"]),
        lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
        product,
    )

    class Turns(jaxtrain.Callback):
        def on_train_begin(self, trainer: jaxtrain.Trainer) -> None:
            if mode in ("export", "check"):
                # Not at the top: another checkout may lack what this module imports.
                from benchmarks.versus_torch import job

                job.export(trainer, Path(folder))
                if mode == "export":
                    next(server)
                if step := job.fixed_noise_step(trainer):
                    batches = map(trainer.loader.batch, range(trainer.total_steps))
                    self.run_steps(step, trainer.state, batches)
            if mode == "adapters":
                from jaxtrain.config.sources import read_stored
                from jaxtrain.recipes.building import make_recipe

                _, recipe = make_recipe(read_stored(trainer.run_dir).with_purpose("load"))
                (out := Path(folder, "adapter")).mkdir()
                recipe.export_adapter_fn(trainer.state.model, out, "float32")
            if mode == "bare":
                self.run_bare(trainer)

        def on_train_batch_end(self, trainer: jaxtrain.Trainer, metrics: dict[str, Any]) -> None:
            latest["loss"] = metrics["loss"]
            next(server)

        def run_bare(self, trainer: jaxtrain.Trainer) -> None:
            from jaxtrain.core.placement import place_batch

            rows = map(trainer.loader.batch, range(trainer.total_steps))
            batches = [place_batch(batch, trainer.mesh, maskable=True) for batch in rows]
            state = trainer.state
            step = trainer.train_step.trace(state, batches[0]).lower().compile()
            self.run_steps(step, state, itertools.cycle(batches))

        def run_steps(self, step: Callable[..., Any], state: Any, batches: Iterable[Any]) -> None:
            for batch in batches:
                state, metrics = step(state, batch)
                latest["loss"] = metrics["loss"]
                next(server)

    return Turns()
