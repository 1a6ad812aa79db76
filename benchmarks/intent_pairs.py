"""Makes preference pairs of Banking77: a question's own intent against another, drawn at random.

python -m benchmarks.intent_pairs banking77_train.csv train.jsonl [--count N]
"""

import argparse
import csv
import json
import random
from pathlib import Path


def intent_pairs(table: Path) -> list[dict[str, str]]:
    """One pair for each row of `text` and `category`, in a seeded random order."""
    with table.open(encoding="utf-8", newline="") as file:
        rows = [(row["text"], row["category"].replace("_", " ")) for row in csv.DictReader(file)]
    intents, draw = sorted({intent for _, intent in rows}), random.Random(0)
    draw.shuffle(rows)
    return [
        {
            "prompt": f"{text.strip()}\nIntent:\n",
            "chosen": intent,
            "rejected": draw.choice([other for other in intents if other != intent]),
        }
        for text, intent in rows
    ]


def write_pairs(file: Path, pairs: list[dict[str, str]]) -> None:
    file.write_text("".join(json.dumps(pair) + "\n" for pair in pairs), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int)
    arguments = parser.parse_args()
    write_pairs(arguments.out, intent_pairs(arguments.table)[: arguments.count])
