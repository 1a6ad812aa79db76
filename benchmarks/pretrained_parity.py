"""Compares real pretrained models with `transformers`: the loss on a text, and greedy output.

python -m benchmarks.pretrained_parity distilbert/distilgpt2 [MORE NAMES OR FOLDERS]
"""

import argparse
import sys

import jax
import numpy as np
import torch
import transformers

import jaxtrain
from jaxtrain.models.lm.loss import language_model_loss
from jaxtrain.pretrained.tokenizer_files import tokenizer_in

TEXT = (
    "A training run is a long chain of small updates. If one link is lost, or silently changed, "
    "the figure at the end no longer says what it seems to say.\n\nIn 2019, 37 of 120 runs failed!"
)
PROMPT = "The capital of France is a city that"


def compare(name: str) -> bool:
    """Prints both sides' results, and says whether they agree."""
    ours, tokenizer = (
        jaxtrain.load(name),
        tokenizer_in(jaxtrain.open_source(name).folder),
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    ids = np.array([jaxtrain.encode_prompt(tokenizer, TEXT)])
    batch = {"inputs": ids[:, :-1], "targets": ids[:, 1:], "mask": ids[:, 1:] >= 0}
    loss = jax.jit(language_model_loss)(ours, batch, None)
    our_loss = float(loss.total.sum() / loss.weight.sum())
    encoded = their_tokenizer(TEXT, return_tensors="pt")
    their_loss = theirs(**encoded, labels=encoded["input_ids"]).loss.item()

    is_chat = bool(their_tokenizer.chat_template)
    asked = jaxtrain.encode_prompt(tokenizer, PROMPT, "chat" if is_chat else "text")
    greedy = {"temperature": 0, "max_new_tokens": 40, "stop_ids": tokenizer.stop_ids}
    steps = jaxtrain.generate(ours, [asked], key=jax.random.key(0), **greedy)
    our_text = "".join(tokenizer.stream((row[0] for row in steps), asked))
    prompt = their_tokenizer(PROMPT, return_tensors="pt")
    if is_chat:
        prompt = their_tokenizer.apply_chat_template(
            [{"role": "user", "content": PROMPT}],
            add_generation_prompt=True,
            return_tensors="pt",
            return_dict=True,
        )
    new = theirs.generate(**prompt, max_new_tokens=40, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]
    # Our stream puts a chat's answer on a line of its own.
    their_text = "\n" * is_chat + their_tokenizer.decode(new, skip_special_tokens=True)

    print(f"{name}: loss {our_loss:.6f} against {their_loss:.6f}\n  {our_text!r}\n  {their_text!r}")
    return abs(our_loss - their_loss) < 1e-3 and our_text == their_text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    verdicts = [compare(name) for name in parser.parse_args().names]
    sys.exit(not all(verdicts))
