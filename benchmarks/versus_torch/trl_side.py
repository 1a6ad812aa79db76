"""`trl_side FOLDER` trains with TRL's `DPOTrainer`, as FOLDER's `job.json` and `pairs.jsonl` say.

It first writes its new adapters to FOLDER, for the other side to start from.
"""

import json
import sys
from pathlib import Path

from jaxtrain.tools.benchmark import turns


def main(folder: Path) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    job = json.loads((folder / "job.json").read_text())
    pairs = list(map(json.loads, (folder / "pairs.jsonl").read_text("utf-8").splitlines()))
    losses: list[float] = []
    server = turns.serve(lambda: losses[-1])

    class Turns(transformers.TrainerCallback):
        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            losses.append(logs["loss"])
            next(server)

    settings = trl.DPOConfig(
        output_dir=str(folder / "trl"),
        beta=job["beta"],
        max_steps=job["steps"],
        per_device_train_batch_size=job["batch_size"],
        train_sampling_strategy="sequential",
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        adam_beta2=0.99,
        bf16=False,
        gradient_checkpointing=False,  # On by default, which would slow TRL down.
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    trainer = trl.DPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32),
        args=settings,
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=transformers.AutoTokenizer.from_pretrained(job["model"]),
        peft_config=peft.LoraConfig(
            task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"
        ),
        callbacks=[Turns()],
    )
    trainer.model.save_pretrained(folder / "adapter")
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
