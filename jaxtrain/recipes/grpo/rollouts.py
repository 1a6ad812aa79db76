"""Has the model answer each prompt of a batch several times, and rewards the answers."""

import json
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxtrain import (
    Completion,
    PreparedData,
    TextSampler,
    TrainState,
    compute_dtype,
    generate,
    on_each_process,
)
from jaxtrain.recipes.grpo.rewards import Rewards, group_statistics

Batch = dict[str, Any]
FIGURES = ("reward", "reward_std", "no_signal", "answer_tokens", "cut_share")


class Rollouts(TextSampler):
    """Its `batch_fn` adds to a batch of prompts what the loss needs.

    That is `answers` and their `mask`, `[prompts, group, length]`, the `advantages`,
    `[prompts, group]`, and `figures`, `[prompts, len(names), 2]`, each a total and its weight.
    """

    def __init__(self, data: PreparedData) -> None:
        super().__init__(data)
        self.settings, self.rewards = data.config.grpo, Rewards(data.config, data.sources)
        for task, rows in data.tasks.items():
            self.rewards.check_references(task, map(json.loads, rows.records))
        self.names = [*FIGURES, *(f"reward_{name}" for name in self.rewards.names)]

    def batch_fn(self, state: TrainState, batch: Batch, key: jax.Array) -> Batch:
        """All processes sample all prompts together, so that their number changes no draw."""
        rows = {name: batch[name] for name in ("prompt", "prompt_length")}
        count = len(batch["prompt"]) * self.settings.group_size
        written = self._write(state.model, process_allgather(rows, tiled=True), key)
        written = written[jax.process_index() * count :][:count]
        records = list(map(json.loads, batch["record"]))
        is_real, step = batch["task_id"] >= 0, int(state.step)
        values = on_each_process(lambda: self._values(records, written, is_real, step))
        return batch | self._arrays(written, values)

    def blank(self, state: TrainState, batch: Batch) -> Batch:
        """A batch of the same shapes as that of `batch_fn`."""
        shape = len(batch["prompt"]), self.settings.group_size, len(self.rewards.names)
        written = [Completion([], None, [])] * shape[0] * shape[1]
        return batch | self._arrays(written, np.zeros(shape))

    def __call__(self, model: Any, prompts: Sequence[Any], key: jax.Array) -> list[Any]:
        """For each row, its best and its worst answer. Other prompts are sampled as usual."""
        if not all(isinstance(row, Mapping) for row in prompts):
            return super().__call__(model, prompts, key)
        rows = {name: np.stack([row[name] for row in prompts]) for name in prompts[0]}
        records, written = list(map(json.loads, rows["record"])), self._write(model, rows, key)
        totals = self.rewards.totals(self._values(records, written, np.ones(len(records), bool), 0))
        samples = []
        for number, (record, own) in enumerate(zip(records, totals, strict=True)):
            asked, order = record["prompt"], np.argsort(np.nan_to_num(own, nan=np.inf))
            lines = [asked if isinstance(asked, str) else asked[-1]["content"]]
            for label, n in (
                ("Best", np.argmax(np.nan_to_num(own, nan=-np.inf))),
                ("Worst", order[0]),
            ):
                answer = self.text(written[number * len(own) + n].ids)
                lines.append(f"{label}, with reward {own[n]:.4g}: {answer}")
            samples.append("\n".join(lines))
        return samples

    def _write(self, model: Any, rows: Mapping[str, Any], key: jax.Array) -> list[Completion]:
        """Samples from the very distribution that the loss differentiates, in its precision."""
        tokenizer, settings = self.data.require_tokenizer(), self.settings
        if compute_dtype(self.data.config) == jnp.bfloat16:
            model = jax.tree.map(
                lambda x: x.astype("bfloat16") if x.dtype == "float32" else x, model
            )
        return generate(
            model,
            [
                ids[:length]
                for ids, length in zip(rows["prompt"], rows["prompt_length"], strict=True)
            ],
            key=key,
            repeats=settings.group_size,
            pad_to=rows["prompt"].shape[1],
            max_new_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            stop_ids=tokenizer.stop_ids,
            vocab_limit=tokenizer.vocab_size,
        ).completions()

    def _values(
        self, records: list[Any], written: list[Completion], is_real: np.ndarray, step: int
    ) -> np.ndarray:
        """`[prompts, group, rewards]`. Padding has none."""
        group, tokenizer = self.settings.group_size, self.data.require_tokenizer()
        real = np.flatnonzero(is_real.repeat(group))
        values = np.full((len(written), len(self.rewards.names)), np.nan)
        plain = ([id_ for id_ in written[n].ids if id_ not in tokenizer.special_ids] for n in real)
        values[real] = self.rewards(
            [records[n // group] for n in real],
            completions=["".join(tokenizer.stream(ids)) for ids in plain],
            completion_ids=[_with_stop(written[n]) for n in real],
            trainer_state=SimpleNamespace(global_step=step, max_steps=self.data.config.train.steps),
        )
        return values.reshape(len(records), group, -1)

    def _arrays(self, written: list[Completion], values: np.ndarray) -> Batch:
        shape = *values.shape[:2], self.settings.max_new_tokens
        rows = [ids + [-1] * (shape[2] - len(ids)) for ids in map(_with_stop, written)]
        answers, totals = np.array(rows, np.int32).reshape(shape), self.rewards.totals(values)
        advantages, spread = group_statistics(totals)
        is_cut = np.reshape([one.stop_id is None for one in written], shape[:2])
        by_name = [totals, spread[:, None], spread[:, None] == 0, (answers >= 0).sum(2), is_cut]
        by_name += list(np.moveaxis(values, 2, 0))
        figures = [(np.nansum(x, 1), (~np.isnan(x)).sum(1)) for x in by_name]
        return {
            "answers": answers.clip(0),
            "mask": answers >= 0,
            "advantages": advantages.astype(np.float32),
            "figures": np.array(figures, np.float32).transpose(2, 0, 1),
        }


def _with_stop(written: Completion) -> list[int]:
    """The token that ends an answer is one of the model's choices, and is learned."""
    return written.ids if written.stop_id is None else [*written.ids, written.stop_id]
