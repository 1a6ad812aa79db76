"""python -m benchmarks.florence2 parity|speed|plan|bart FOLDER [ARGUMENT ...]

The first three use random weights in the shape of Florence-2-base, which they keep in FOLDER.

parity  compares pixels, ids, logits, loss, and greedy and beam answers with `transformers`.
speed   times a step of LoRA on one picture against `transformers` with PEFT.
plan    is `jaxtrain inspect` with `configs/florence2.yaml`, and gets the further arguments.
bart    puts the weights of facebook/bart-large-cnn into the text half, and compares that.
"""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks import steps
from benchmarks.florence2 import random_model
from jaxtrain.config.sources import read_settings, resolve

CONFIG = str(Path(__file__).parents[2] / "configs/florence2.yaml")
ANSWER = "".join(f"a cat<loc_{n}><loc_{2 * n}><loc_{500 + n}><loc_{900 + n}>" for n in range(6))
ASKED = [((480, 640), "<OD>", ANSWER), ((1001, 333), "<CAPTION>", "a cat on a mat")]
NEWS = (
    "The town council voted on Tuesday to close the old bridge for two years. Engineers had found "
    "cracks in three of its piers, and said that a repair would cost less than a new bridge. Buses "
    "will take the northern road, which adds ten minutes to a trip into the centre."
)


def prepared(folder: Path) -> list[str]:
    """Writes the model, two pictures and their records, and gives the settings that name them."""
    if not (folder / "base").exists():
        text = random_model.BASE_TEXT | {"vocab_size": 51328}
        random_model.write_model(folder / "base", 768, text, {}, noise=0.01)
    lines = []
    for number, (size, prefix, suffix) in enumerate(ASKED):
        coarse = np.random.default_rng(number).integers(0, 256, (24, 24, 3), np.uint8)
        Image.fromarray(coarse).resize(size[::-1]).save(folder / f"{number}.png")
        lines.append({"task": "t", "image": f"{number}.png", "prefix": prefix, "suffix": suffix})
    (folder / "records.jsonl").write_text("\n".join(map(json.dumps, lines * 4)))
    task = f"{{path: {folder}/records.jsonl, val_path: {folder}/records.jsonl}}"
    return [
        f"model.pretrained={folder}/base",
        f"run_dir={folder}/run",
        f"data.tasks.pictures={task}",
    ]


def their_inputs(folder: Path, numbers: list[int]) -> tuple[dict[str, Any], torch.Tensor]:
    processor = transformers.AutoProcessor.from_pretrained(folder / "base")
    images = [Image.open(folder / f"{number}.png") for number in numbers]
    _, prompts, answers = zip(*(ASKED[number] for number in numbers), strict=True)
    inputs = processor(images=images, text=list(prompts), padding=True, return_tensors="pt")
    labels = processor.tokenizer(list(answers), padding=True, return_tensors="pt")
    return dict(inputs), labels["input_ids"].masked_fill(labels["attention_mask"] == 0, -100)


@torch.no_grad()
def parity(folder: Path) -> bool:
    import jax

    import jaxtrain

    recipe = jaxtrain.vlm_recipe(resolve(read_settings(CONFIG, None, prepared(folder))))
    batch = jax.tree.map(lambda *x: np.stack(x), recipe.tasks["t"][0], recipe.tasks["t"][1])
    ours, (inputs, labels) = jaxtrain.load(folder / "base"), their_inputs(folder, [0, 1])
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(folder / "base")
    expected, shape = theirs(**inputs, labels=labels), ours.encoder.shape

    @jax.jit
    def results(model: Any) -> tuple[Any, ...]:
        features = model.encode(batch["tiles"])
        seen, loss = (
            model.seen(batch, features),
            recipe.loss_fn(model, batch | {"features": features}, None),
        )
        hidden = model.language.hidden(seen["inputs"], encoded=seen["encoded"])
        soft = model.connector(features)
        return model.language.logits(hidden), loss.total.sum() / loss.weight.sum(), soft

    logits, loss, soft = results(ours)
    pixels = (batch["tiles"][:, 0] - np.array(shape.mean)) / shape.std
    gaps = {
        "pixels": pixels.transpose(0, 3, 1, 2) - inputs["pixel_values"].numpy(),
        "ids": batch["sources"] - (inputs["input_ids"] * inputs["attention_mask"]).numpy(),
        "logits": (logits - expected.logits.numpy())[batch["mask"]],
        "loss": loss - expected.loss.item(),
    }
    print({name: f"{np.abs(gap).max():.1e}" for name, gap in gaps.items()})
    rows = zip(ours.numbered(batch["sources"]), batch["source_mask"], strict=True)
    prompts = [ids[mask] for ids, mask in rows]
    encoded = transformers.modeling_outputs.BaseModelOutput(expected.encoder_last_hidden_state)
    asked = {"encoder_outputs": encoded, "attention_mask": inputs["attention_mask"]}
    are_same = same_answers(ours.language, prompts, soft, theirs, asked, 12)
    return are_same and all(np.abs(gap).max() < 1e-4 for gap in gaps.values())


def same_answers(ours: Any, prompts: Any, soft: Any, theirs: Any, asked: Any, count: int) -> bool:
    import jax

    import jaxtrain

    results = []
    for search in ({"num_beams": 1, "no_repeat_ngram_size": 0}, random_model.SEARCH):
        options = {"beams": jaxtrain.BeamSearch(**search)} if search["num_beams"] > 1 else {}
        options |= {"max_new_tokens": count, "temperature": 0, "stop_ids": [2], "soft_tokens": soft}
        found = jaxtrain.generate(ours, prompts, key=jax.random.key(0), **options).completions()
        given = {name: type(x)(**x) if isinstance(x, dict) else x for name, x in asked.items()}
        plain = {"min_length": 0, "length_penalty": 1.0, "forced_bos_token_id": 0}
        rows = theirs.generate(**given, max_new_tokens=count + 2, **plain, **search)[:, 2:].tolist()
        results.append([one.ids for one in found] == [row[: row.index(2)] for row in rows])
        print(f"{search}: {[len(one.ids) for one in found]} tokens, the same: {results[-1]}")
    return all(results)


@torch.no_grad()
def bart(folder: Path, name: str = "facebook/bart-large-cnn") -> bool:
    import jax

    import jaxtrain

    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    text = {"d_model": 1024, "layers": 12, "attention_heads": 16, "ffn_dim": 4096}
    text["vocab_size"] = theirs.config.vocab_size
    whole = random_model.write_model(folder / "bart", 8, text, random_model.stages([8], [1], 4))
    whole.model.language_model.load_state_dict(theirs.model.state_dict())
    whole.save_pretrained(folder / "bart")
    ours = jaxtrain.load(folder / "bart").language
    asked = dict(transformers.AutoTokenizer.from_pretrained(name)([NEWS], return_tensors="pt"))
    ids = asked["input_ids"].numpy()
    answer = np.hstack([[[2]], ids[:, :20]])
    expected = theirs(**asked, decoder_input_ids=torch.tensor(answer)).logits.numpy()
    found = jax.jit(lambda m: m.logits(m.hidden(answer, encoded=m.encode(ids, ids >= 0))))(ours)
    print(f"logits differ by {(gap := np.abs(found - expected).max()):.1e}")
    return same_answers(ours, ids, None, theirs, asked, 40) and gap < 1e-3


def speed(folder: Path) -> bool:
    import peft

    from jaxtrain.recipes.vlm.features import features_of, tile_encoder

    config = resolve(read_settings(CONFIG, None, [*prepared(folder), "data.batch_size=1"]))
    trainer, recipe = steps.own_trainer(config)
    encoder = tile_encoder(recipe.config, trainer.state.model, cached=False)

    def uncached(state: Any, batch: Any, _: int) -> Any:
        features = features_of(encoder, batch["tiles"], batch["tile_count"])
        return {name: x for name, x in batch.items() if name != "tiles"} | {"features": features}

    def cached(state: Any, batch: Any, number: int) -> Any:
        for other in range(8 * (number == 0)):  # Its first step fills the cache.
            recipe.batch_fn(state, trainer.loader.batch(other))
        return recipe.batch_fn(state, batch)

    base = transformers.AutoModelForImageTextToText.from_pretrained(folder / "base")
    layers = r".*(language_model.*(_proj|fc1|fc2)|image_projection)"
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules=layers))
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4)
    batches = itertools.cycle([their_inputs(folder, [number]) for number in (0, 1)])

    def theirs() -> None:
        inputs, labels = next(batches)
        model(**inputs, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    own = {"jaxtrain": uncached, "with cached pictures": cached}
    sides = {name: steps.own_step(trainer, prepare) for name, prepare in own.items()}
    steps.compare(sides | {"PEFT": theirs}, "PEFT", rounds=4)
    return True


def plan(folder: Path, *arguments: str) -> bool:
    words = "-m", "jaxtrain.main", "inspect", "--config", CONFIG, *prepared(folder), *arguments
    return subprocess.run([sys.executable, *words], check=False).returncode == 0


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (parity, speed, plan, bart)}
    if len(sys.argv) < 3 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    (place := Path(sys.argv[2]).absolute()).mkdir(parents=True, exist_ok=True)
    sys.exit(not jobs[sys.argv[1]](place, *sys.argv[3:]))
