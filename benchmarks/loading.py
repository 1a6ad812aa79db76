"""Measures the data path: random access, memory, streaming, and preparing a corpus.

    python -m benchmarks.loading [--corpus-mb 100 1000] [--files 100] [--batches 2000] [--json]

Each corpus is generated, then prepared in a process of its own with an empty cache. The files go
in a temporary folder (see TMPDIR), which needs about twice the corpora's size.
"""

import argparse
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import make_tokenizer, prepare_tasks
from jaxtrain.data.text.token_rows import TokenRows

BILLION = 10**9
_LETTERS = "eeeeeeetttttaaaaooooiiiinnnnssssrrrhhhllddcumfpgwybvkxjqzéü"
_GAPS = {" ": 0.86, ", ": 0.06, ". ": 0.05, "? ": 0.005, " — ": 0.005, ".\n": 0.015, "\n\n": 0.005}


class Numbers:
    """A source of any size that holds nothing: each row is its own number."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, int]:
        return {"x": index}


def write_corpus(folder: Path, size: int, files: int) -> None:
    """Writes about `size` bytes in all of made-up words in Zipf's proportions, and random numbers.

    As in real text, new words keep appearing: there is one for each 500 bytes, up to a million.
    """
    random = np.random.default_rng(0)
    count = min(max(size // 500, 1000), 10**6)
    ends = np.cumsum(random.integers(1, 4, count) + np.log10(np.arange(count) + 1) * 1.3 // 1)
    letters = "".join(random.choice(list(_LETTERS), int(ends[-1])).tolist())
    cuts = [0, *ends.astype(int).tolist()]
    words = np.array([letters[cuts[n] : cuts[n + 1]] for n in range(count)], object)
    words[5::7] = [word.title() for word in words[5::7]]
    gaps = np.array(list(_GAPS), object)
    folder.mkdir()
    for number in range(files):
        with (folder / f"{number:05}.txt").open("wb") as out:
            while (left := size // files - out.tell()) > 0:
                length = min(left // 8 + 1, 1 << 17)
                drawn = words[(count ** random.random(length)).astype(int) - 1]
                drawn[50::100] = list(map(str, random.integers(10**5, size=len(drawn[50::100]))))
                between = random.choice(gaps, length, p=[*_GAPS.values()])
                out.write("".join(drawn + between).encode())


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def prepare(path: Path, args: argparse.Namespace) -> tuple[dict[str, float], TokenRows]:
    """Trains a tokenizer and tokenizes, from an empty cache. It needs a process of its own."""
    os.environ["JAXTRAIN_CACHE"] = str(path.with_suffix(".cache"))
    specs = [TaskSpec("text", str(path))]
    start, cpu_start = time.perf_counter(), time.process_time()
    tokenizer = make_tokenizer(specs, kind="bpe", vocab_size=args.vocab_size, val_fraction=0.1)
    trained = time.perf_counter()
    tasks = prepare_tasks(specs, tokenizer, seq_len=args.seq_len, val_fraction=0.1, seed=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tokens = sum(part.targets for part in tasks.parts["text"])
    figures = {
        "corpus_mb": _size(path) / 1e6,
        "tokens": tokens,
        "cache_bytes_a_token": _size(path.with_suffix(".cache")) / tokens,
        "wall_s": time.perf_counter() - start,
        "tokenizing_s": time.perf_counter() - trained,
        "cpu_s": time.process_time() - cpu_start,
        "peak_mb": peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
    }
    return figures, tasks.train["text"]


def _mixture(size: int, batch_size: int) -> TaskLoader:
    tasks = {"large": Numbers(size), "medium": Numbers(20_000), "small": Numbers(200)}
    return TaskLoader(tasks, batch_size, process_count=1)


def random_access(args: argparse.Namespace) -> dict[str, float]:
    """Median times of two steps' batches, in turns, so that noise and caches favour neither."""
    loader = _mixture(BILLION, args.batch_size)
    times: dict[int, list[float]] = {0: [], BILLION: []}
    for _ in range(args.rounds):
        for step, taken in times.items():
            start = time.perf_counter()
            loader.batch(step)
            taken.append(time.perf_counter() - start)
    first, far = (statistics.median(taken) * 1e6 for taken in times.values())
    return {"step_0_us": first, "step_1e9_us": far, "ratio": far / first}


def index_memory(args: argparse.Namespace) -> dict[str, float]:
    """The most that Python and NumPy hold while a loader is made and gives ten batches."""
    peaks = {}
    for name, size in {"million_rows_mb": 10**6, "billion_rows_mb": BILLION}.items():
        tracemalloc.start()
        loader = _mixture(size, args.batch_size)
        for power in range(10):
            loader.batch(10**power)
        peaks[name] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    return peaks


def streaming(rows: TokenRows, args: argparse.Namespace) -> dict[str, float]:
    """The rate of scored tokens from shuffled, memory-mapped rows, with no worker processes."""
    with TaskLoader(rows, args.batch_size, process_count=1).stream() as stream:
        next(stream)
        start = time.perf_counter()
        tokens = sum(int(np.count_nonzero(next(stream)["mask"])) for _ in range(args.batches))
        seconds = time.perf_counter() - start
    return {"tokens": tokens, "million_tokens_per_s": tokens / seconds / 1e6}


def _alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def measure(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Every figure, by subject."""
    results = {}
    with tempfile.TemporaryDirectory(prefix="jaxtrain-loading-") as folder:
        # This comes first because on Linux a child's peak memory starts at its parent's.
        sizes = sorted(set(args.corpus_mb))
        for size in sizes:
            path = Path(folder) / f"{size}.corpus"
            _alone(write_corpus, path, int(size * 1e6), args.files)
            figures, rows = _alone(prepare, path, args)
            shutil.rmtree(path)
            results[f"prepare {size:g} MB"] = figures
            figures["wall_ratio"] = figures["wall_s"] / next(iter(results.values()))["wall_s"]
        results["stream"] = streaming(rows, args)
    return {**results, "random access": random_access(args), "memory": index_memory(args)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--corpus-mb", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--files", type=int, default=100, help="that each corpus is in")
    parser.add_argument("--vocab-size", type=int, default=8000)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--batches", type=int, default=2000, help="streamed from the last corpus")
    parser.add_argument("--rounds", type=int, default=500, help="of random access")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)
    results = measure(args)
    if args.json:
        print(json.dumps(results))
        return
    for subject, figures in results.items():
        shown = (f"{name} {round(value, 2):,}" for name, value in figures.items())
        print(f"{subject:<18}" + "  ".join(shown))


if __name__ == "__main__":
    main()
