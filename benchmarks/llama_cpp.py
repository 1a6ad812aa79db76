"""Exports models as GGUF and compares llama.cpp with jaxtrain: ids, logits and greedy answers.

python -m benchmarks.llama_cpp BINARIES [RUN OR MODEL ...] [--prompts FILE] [--dtype q8_0]

BINARIES is the folder of `llama-server`. Without a run or a model, it takes tiny random models of
each family, which need `transformers`.
"""

import argparse
import contextlib
import http.client
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxtrain
from jaxtrain.data.text.passages import encode_passages
from jaxtrain.data.text.record_text import render_prompt
from jaxtrain.errors import DataError
from jaxtrain.pretrained.tokenizer_files import tokenizer_in
from jaxtrain.recipes.exporting import export
from jaxtrain.recipes.registry import source_config

WORDS = (
    "The", "quick", "brown fox", "it's", "WE'LL", "don't", "camelCase", "snake_case", "3.14159",
    "1234567", "2019", "$5,000", "café", "Größe", "Привет", "你好，世界", "こんにちは",
    "한국어", "مرحبا", "नमस्ते", "🙂", "½", "x²", "...", "?!", "(a+b)/c", "</b>", "ROMEO:",
    "thou art",
)  # fmt: skip
GAPS = (" ", " ", " ", "", "  ", "    ", " " * 19, "\n", "\n\n", "\t", "\r\n", " \n ", "\u00a0")
PROMPTS = ["The capital of France is", "My card has not arrived.", "What is 12 times 12?"]
TOLERANCES = {"float32": 0.01, "float16": 0.02, "bfloat16": 0.1, "q8_0": 0.25}
"""Of a log-probability, over the deviation of all. llama.cpp rounds GELU even in float32."""

Post = Callable[..., Any]


@contextlib.contextmanager
def serving(binaries: Path, file: Path) -> Iterator[Post]:
    """Runs `llama-server` on this machine. Gives `post(path, **fields)`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(path: str, **fields: Any) -> Any:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", path, json.dumps(fields))
            reply = connection.getresponse()
            if reply.status != 200:
                raise ConnectionError(reply.read().decode())
            return json.loads(reply.read().decode(errors="replace"))

    options = f"--host 127.0.0.1 --port {port} -c 512 -np 1 -t 1 -fa off -ctk f32 -ctv f32"
    command = [binaries / "llama-server", "-m", file, *options.split()]
    log = file.with_suffix(".log")
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionError):
                    post("/tokenize", content="")
                    break
                time.sleep(0.1)
            else:
                raise SystemExit(f"llama-server ended:\n{log.read_text(errors='replace')[-2000:]}")
            yield post
        finally:
            server.kill()


def varied_texts(tokenizer: jaxtrain.Tokenizer, count: int = 300) -> list[str]:
    """Texts of many scripts, numbers and kinds of space, of the parts that the tokenizer knows."""

    def is_known(text: str) -> bool:
        with contextlib.suppress(DataError):
            return tokenizer.encode(text) is not None
        return False

    rng = random.Random(0)
    words, gaps = (list(filter(is_known, parts)) for parts in (WORDS, GAPS))
    words += tokenizer.stop_texts
    return ["".join(rng.choice(words) + rng.choice(gaps) for _ in range(8)) for _ in range(count)]


def logit_gap(post: Post, model: Any, vocab_size: int) -> float:
    """The largest error in the likeliest tokens' log-probabilities, over their deviation."""
    ids = np.random.default_rng(0).integers(0, vocab_size, min(48, model.config.max_len - 2))
    ours = np.asarray(jax.nn.log_softmax(model(ids[None])[0, :, :vocab_size]))
    gaps = []
    for length in (1, 7, len(ids)):
        # The grammar keeps the sampled token whole text, without which no figures are sent.
        asked = {"n_predict": 1, "n_probs": 256, "grammar": "root ::= [a-z]", "cache_prompt": False}
        reply = post("/completion", prompt=ids[:length].tolist(), **asked)
        row, theirs = ours[length - 1], reply["completion_probabilities"][0]["top_logprobs"]
        gaps += [abs(row[token["id"]] - token["logprob"]) / row.std() for token in theirs]
    return max(gaps)


def same_answers(
    post: Post, model: Any, tokenizer: jaxtrain.Tokenizer, format: Any, prompts: list[str]
) -> int:
    """How many prompts get the same ids, through the file's template, and the same answer."""
    format = format or ("chat" if tokenizer.template else "text")
    passages = [render_prompt(prompt, format, tokenizer) for prompt in prompts]
    rows = [[x for ids in encode_passages(tokenizer, [p]) for x in ids] for p in passages]
    ends = {"stop_ids": tokenizer.stop_ids, "vocab_limit": tokenizer.vocab_size}
    greedy = {"max_new_tokens": 24, "key": jax.random.key(0), "temperature": 0}
    columns = np.array(list(jaxtrain.generate(model, rows, **greedy, **ends)))
    same = 0
    for prompt, row, ours in zip(prompts, rows, columns.reshape(-1, len(rows)).T, strict=True):
        text = prompt
        if format != "text":
            text = post("/apply-template", messages=[{"role": "user", "content": prompt}])["prompt"]
        ids = post("/tokenize", content=text, add_special=True)["tokens"]
        asked = {"n_predict": 24, "temperature": 0, "return_tokens": True, "cache_prompt": False}
        reply = post("/completion", prompt=text, **asked)
        theirs = reply["tokens"][: -1 if reply["stop_type"] == "eos" else None]
        if (ids, theirs) == (row, ours[ours >= 0].tolist()):
            same += 1
        else:
            print(f"  {prompt!r}: {row} gives {ours.tolist()}; llama.cpp: {ids} gives {theirs}")
    return same


def compare(binaries: Path, source: str, dtype: str, prompts: list[str]) -> bool:
    """Prints how far the two agree, and says whether that is far enough."""
    config, model = source_config(source), jaxtrain.load(source)
    tokenizer = tokenizer_in(jaxtrain.open_source(source).folder)
    assert tokenizer is not None
    with tempfile.TemporaryDirectory() as scratch:
        export(config, "latest", file := Path(scratch, "model.gguf"), ema=None, dtype=dtype)
        with serving(binaries, file) as post:
            texts = varied_texts(tokenizer)
            split = sum(
                post("/tokenize", content=x)["tokens"] == tokenizer.encode(x) for x in texts
            )
            gap = logit_gap(post, model, min(tokenizer.vocab_size, model.config.vocab_size))
            format = config.samples.format
            same = same_answers(post, model, tokenizer, format, prompts) if prompts else 0
    print(
        f"{Path(source).name}, {dtype}: ids {split}/{len(texts)}, logits within {gap:.1e} of their "
        f"deviation, answers {same}/{len(prompts)}",
        flush=True,
    )
    return split == len(texts) and gap < TOLERANCES[dtype] and same == len(prompts)


def main() -> None:
    """Exits with 1 if anything differs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("sources", nargs="*")
    parser.add_argument("--prompts", type=Path, help="a file of one prompt a line")
    parser.add_argument("--dtype", default="float16", choices=list(TOLERANCES))
    given = parser.parse_args()
    prompts = given.prompts.read_text("utf-8").splitlines() if given.prompts else PROMPTS
    with tempfile.TemporaryDirectory() as scratch:
        sources = given.sources
        if not sources:
            from tests.gguf_models import MODELS, save_tiny

            sources, prompts = [str(save_tiny(Path(scratch, x), x)) for x in MODELS], []
        agree = [compare(given.binaries, source, given.dtype, prompts) for source in sources]
    sys.exit(not all(agree))


if __name__ == "__main__":
    main()
