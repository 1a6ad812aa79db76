"""python -m benchmarks.versus_torch.grpo [ROUNDS]

Times a step of `configs/grpo.yaml` with its rollouts, against TRL's `GRPOTrainer` with PEFT: 4
prompts with 8 answers of up to 32 tokens each, in float32. Both sides' answers run to that limit in
nearly every batch. The steps take turns.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import jax
import peft
import transformers
import trl

from benchmarks import steps
from jaxtrain.config.sources import read_settings, resolve

CONFIG, LIMIT = str(Path(__file__).parents[2] / "configs/grpo.yaml"), 32


def brevity(completions: list[Any], **_: Any) -> list[float]:
    return [-float(len(one[0]["content"])) for one in completions]


def main(folder: Path, rounds: int) -> None:
    asked = (
        f"Tom has {n} apples and buys {n % 7 + 2} more. How many has he?" for n in range(10, 99)
    )
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in asked]
    (data := folder / "asked.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = [f"grpo={{rewards: ['{__name__}:brevity'], max_new_tokens: {LIMIT}}}"]
    config = resolve(read_settings(CONFIG, str(data), [*keys, f"run_dir={folder}/run"]))
    ours, recipe = steps.own_trainer(config)
    step = steps.own_step(
        ours, lambda *given: recipe.batch_fn(*given[:2], jax.random.key(given[2]))
    )

    settings = trl.GRPOConfig(
        str(folder / "trl"),
        per_device_train_batch_size=config.data.batch_size * config.grpo.group_size,
        num_generations=config.grpo.group_size,
        max_completion_length=LIMIT,
        learning_rate=config.optimizer.lr,
        max_steps=10**6,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,  # On by default, which would slow TRL down.
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    theirs = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(config.model.pretrained, dtype="float32"),
        [brevity],
        settings,
        datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(
            r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    theirs.create_optimizer()
    theirs.current_gradient_accumulation_steps = 1
    batches = iter(theirs.get_train_dataloader())

    def their_step() -> None:
        theirs.training_step(theirs.model, next(batches), None)
        theirs.accelerator.clip_grad_norm_(theirs.model.parameters(), 1.0)
        theirs.optimizer.step()
        theirs.model.zero_grad()

    steps.compare({"jaxtrain": step, "TRL": their_step}, "TRL", rounds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 3)
