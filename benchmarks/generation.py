"""python -m benchmarks.generation EXPORT banking77_test.csv [--records N] [--rounds N]

Times greedy answers to Banking77's queries, in float32, against `transformers`' batched `generate`.
The sides take turns on parts of the file. `transformers` gets each part sorted by length. Each side
answers the first part once before the clock runs; any later compiling is counted.
"""

import argparse
import csv
import time
from collections.abc import Callable

from jaxtrain.cli import runtime
from jaxtrain.recipes.registry import source_config

LIMIT = 32
Side = Callable[[list[list[int]]], list[str]]


def ours(folder: str) -> tuple[Side, Callable[[str], list[int]]]:
    """The side that `jaxtrain eval` runs, and what makes a prompt of a query."""
    config = source_config(folder).changed(samples={"max_new_tokens": LIMIT})
    config = runtime.tune_cpu(config).with_purpose("load")
    runtime.start_jax()
    import jaxtrain
    from jaxtrain.recipes.building import make_recipe
    from jaxtrain.recipes.loading import open_state

    config, recipe = make_recipe(config)
    model = open_state(config, recipe, "latest", jaxtrain.make_mesh()).model
    sampler = recipe.sample_fn

    def answer(prompts: list[list[int]]) -> list[str]:
        return [one.text for one in sampler.answers(model, list(map(jaxtrain.Prompt, prompts)))]

    return answer, lambda query: sampler.data.prompt(query).ids


def theirs(folder: str, batch_size: int) -> Side:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")

    def answer(prompts: list[list[int]]) -> list[str]:
        order, found = sorted(range(len(prompts)), key=lambda n: len(prompts[n])), {}
        for start in range(0, len(order), batch_size):
            numbers = order[start : start + batch_size]
            batch = tokenizer.pad({"input_ids": [prompts[n] for n in numbers]}, return_tensors="pt")
            ids = model.generate(**batch, max_new_tokens=LIMIT, do_sample=False)
            written = ids[:, batch["input_ids"].shape[1] :]
            texts = tokenizer.batch_decode(written, skip_special_tokens=True)
            found |= zip(numbers, texts, strict=True)
        return [found[number].strip() for number in range(len(prompts))]

    return answer


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("export")
    parser.add_argument("file")
    parser.add_argument("--records", type=int, help="so many, evenly spaced; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=64, help="of transformers")
    given = parser.parse_args()
    with open(given.file, newline="", encoding="utf-8") as file:
        queries = [row["text"] for row in csv.DictReader(file)]
    count = given.records or len(queries)
    answer, prompt_of = ours(given.export)
    prompts = [prompt_of(queries[n * len(queries) // count]) for n in range(count)]
    sides = {"jaxtrain": answer, "transformers": theirs(given.export, given.batch_size)}
    parts = [prompts[first :: given.rounds] for first in range(given.rounds)]
    totals, same = dict.fromkeys(sides, 0.0), 0
    for name, some in {"jaxtrain": parts[0], "transformers": parts[0][:8]}.items():
        start = time.perf_counter()
        sides[name](some)
        print(f"{name}: the untimed start took {time.perf_counter() - start:.1f} s", flush=True)
    for part in parts:
        answers = []
        for name, side in sides.items():
            start = time.perf_counter()
            answers.append(side(part))
            totals[name] += (seconds := time.perf_counter() - start)
            print(f"{name}: {len(part)} answers in {seconds:.1f} s", flush=True)
        same += sum(a == b for a, b in zip(*answers, strict=True))
    ratio = totals["transformers"] / totals["jaxtrain"]
    print(f"transformers takes {ratio:.2f} times as long; {same} of {count} answers are the same")


if __name__ == "__main__":
    main()
