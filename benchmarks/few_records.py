"""The shortest fine-tuning command against TRL's `SFTTrainer`, each with its own defaults.

    python -m benchmarks.few_records banking77_train.csv banking77_test.csv [--sides jaxtrain,trl]

Both tune rank-8 adapters on 300 questions of ten intents. Each model then answers all test
questions of those intents greedily, through its chat template, in `transformers`.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

MODEL, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
Records = list[dict[str, str]]


def draw(train: Path, test: Path) -> tuple[Records, Records]:
    """Thirty training records of each of ten seeded intents, and all their test records."""

    def read(table: Path) -> Records:
        with table.open(encoding="utf-8", newline="") as file:
            return [
                {"prompt": r["text"], "completion": r["category"]} for r in csv.DictReader(file)
            ]

    chance, rows = random.Random(0), read(train)
    intents = chance.sample(sorted({row["completion"] for row in rows}), 10)
    groups = ([row for row in rows if row["completion"] == intent] for intent in intents)
    chosen = [row for group in groups for row in chance.sample(group, 30)]
    chance.shuffle(chosen)
    return chosen, [row for row in read(test) if row["completion"] in intents]


def by_jaxtrain(records: Records, folder: Path) -> None:
    (file := folder / "records.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    for arguments in (
        ["--data", file.name, f"model.pretrained={MODEL}", f"model.lora.rank={RANK}"],
        ["export", "runs/records", "--out", "model"],
    ):
        subprocess.run([sys.executable, "-m", "jaxtrain.main", *arguments], cwd=folder, check=True)


def by_trl(records: Records, folder: Path) -> None:
    import datasets
    import peft
    import torch
    import trl

    roles = {"prompt": "user", "completion": "assistant"}
    chats = [{key: [{"role": roles[key], "content": r[key]}] for key in roles} for r in records]
    trainer = trl.SFTTrainer(
        MODEL,
        trl.SFTConfig(str(folder / "trl"), report_to="none", use_cpu=not torch.cuda.is_available()),
        train_dataset=datasets.Dataset.from_list(chats),
        peft_config=peft.LoraConfig(r=RANK, task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained(folder / "model")
    trainer.processing_class.save_pretrained(folder / "model")


def count_right(folder: Path, questions: Records) -> int:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    right = 0
    for start in range(0, len(questions), 50):
        batch = questions[start : start + 50]
        chats = [[{"role": "user", "content": row["prompt"]}] for row in batch]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)
        answers = tokenizer.batch_decode(
            ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        right += sum(a.strip() == row["completion"] for a, row in zip(answers, batch, strict=True))
    return right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--sides", default="jaxtrain,trl")
    options = parser.parse_args()
    records, questions = draw(options.train, options.test)
    for side in options.sides.split(","):
        with tempfile.TemporaryDirectory() as scratch:
            {"jaxtrain": by_jaxtrain, "trl": by_trl}[side](records, Path(scratch))
            right = count_right(Path(scratch, "model"), questions)
        print(json.dumps({"side": side, "right": right, "of": len(questions)}))
