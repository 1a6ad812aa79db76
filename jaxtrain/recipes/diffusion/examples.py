"""A diffusion run's examples: ready-made latents, or pictures and captions, encoded or not."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.data.images.rows import PixelRows, spread
from jaxtrain.data.images.spec import ImageSpec, ImageTasks
from jaxtrain.data.images.tasks import prepare_image_tasks
from jaxtrain.data.mapped_rows import MappedRows
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.recipes import builtin_data, same_data
from jaxtrain.recipes.diffusion.captions import (
    TokenizedRows,
    caption_length,
    caption_tokenizer,
    tell_of_cut,
)
from jaxtrain.recipes.diffusion.encoder_folders import (
    Autoencoder,
    TextEncoder,
    find_autoencoder,
    find_text_encoder,
)
from jaxtrain.recipes.diffusion.encoders import running_on
from jaxtrain.recipes.diffusion.model import DataSizes
from jaxtrain.recipes.diffusion.shards import (
    EncoderOutputs,
    caption_shards,
    picture_shards,
    prompt_shards,
)


@dataclasses.dataclass(frozen=True)
class DiffusionData:
    """Rows by task, and what the model must know of them. `unconditional` is one row of context."""

    train: Mapping[str, Any]
    val: Mapping[str, Any]
    sizes: DataSizes
    fingerprints: Mapping[str, str]
    summary: list[str]
    tokenizer: Tokenizer | None = None
    unconditional: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class EncodedRows(MappedRows):
    """Captioned pictures, with what the encoders gave in place of the picture or the caption.

    A row's `posterior` is `[views, 2, h, w, channels]`: the mean and the standard deviation of the
    picture's latents, and then perhaps of its mirror image's.
    """

    pictures: PixelRows
    views: tuple[EncoderOutputs, ...] = ()
    texts: EncoderOutputs | None = None
    text_length: int = 0

    def __len__(self) -> int:
        return len(self.pictures)

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        pictures, captions = self.pictures.numbers(indices)
        if self.views:
            rows = {"posterior": np.stack([v.arrays.padded(pictures, 2)[0] for v in self.views], 1)}
        else:
            rows = {"image": self.pictures.images(pictures)}
        if self.texts:
            return rows | self.texts.padded(captions, self.text_length)
        return rows | {"caption": np.array(self.pictures.store.captions(captions), object)}


def prepare_examples(config: Config) -> DiffusionData:
    """Reads and encodes what the cache lacks."""
    data, named = config.data, config.diffusion
    prepared = prepare_image_tasks(
        _specs(config),
        image_size=data.image_size,
        channels=data.channels,
        val_fraction=data.val_fraction,
        seed=config.seed,
        to_evaluate=config.purpose == "eval",
        encoded=bool(named.autoencoder or named.text_encoder),
        as_format_2=same_data.is_format_2(config),
    )
    if prepared.embedding_shape:
        return _ready_made(prepared, *prepared.embedding_shape)
    captions, count = prepared.captions, config.samples.count
    prompts = tuple(captions[number * len(captions) // count] for number in range(count))
    sizes = DataSizes(prepared.shape, text_length=0, prompts=prompts)
    found = DiffusionData(
        prepared.train, prepared.val, sizes, prepared.fingerprints, prepared.summary
    )
    if named.autoencoder or named.text_encoder:
        found = _with_rows(found, lambda rows, _: EncodedRows(rows))
    if named.autoencoder:
        is_flipped = data.flip and config.purpose == "train"
        found = _with_latents(found, find_autoencoder(named.autoencoder), is_flipped)
    if named.text_encoder:
        return _with_embeddings(
            found, find_text_encoder(named.text_encoder), data.seq_len or 0, data.truncate
        )
    tokenizer = caption_tokenizer(config, captions)
    length = caption_length(tokenizer, captions, data.seq_len, may_cut=data.truncate)
    sizes = dataclasses.replace(found.sizes, text_length=length, vocab_size=tokenizer.vocab_size)
    found = _with_rows(found, lambda rows, _: TokenizedRows(rows, tokenizer, length))
    return dataclasses.replace(found, sizes=sizes, tokenizer=tokenizer)


def _specs(config: Config) -> list[ImageSpec]:
    specs = []
    for name, task in config.data.tasks.items():
        keys = task.model_dump(
            include={"encoding", "layout", "latent_scale", "unconditional", "fields"}
        )
        keys["path"], keys["val_path"] = map(builtin_data.locate, (task.path, task.val_path))
        specs.append(ImageSpec(name, **keys))
    return specs


def _ready_made(prepared: ImageTasks, length: int, width: int) -> DiffusionData:
    sizes = DataSizes(
        prepared.shape,
        length,
        text_width=width,
        channels_first=prepared.layout == "channels_first",
        latent_scale=prepared.latent_scale,
    )
    found = DiffusionData(
        prepared.train, prepared.val, sizes, prepared.fingerprints, prepared.summary
    )
    if prepared.unconditional is None:
        return found
    empty = {"text_embeddings": prepared.unconditional, "text_mask": prepared.unconditional_mask}
    return dataclasses.replace(found, unconditional=empty)


def _with_rows(found: DiffusionData, change: Callable[[Any, bool], Any]) -> DiffusionData:
    """Each task's rows become `change(rows, is_trained_on)`."""
    train = {name: change(rows, True) for name, rows in found.train.items()}
    val = {name: change(rows, False) for name, rows in found.val.items()}
    return dataclasses.replace(found, train=train, val=val)


def _card() -> int | None:
    device = jax.local_devices()[0]
    return device.local_hardware_id if device.platform == "gpu" else None


def _with_latents(found: DiffusionData, autoencoder: Autoencoder, flip: bool) -> DiffusionData:
    def stores(tasks: Mapping[str, EncodedRows]) -> list[Any]:
        return [rows.pictures.store for rows in tasks.values()]

    wanted = [(store, False) for store in stores(found.train) + stores(found.val)]
    wanted += [(store, True) for store in stores(found.train) if flip]
    with running_on(_card()) as run:
        shards = {
            (store, flipped): picture_shards(run, autoencoder, store, flipped=flipped)
            for store, flipped in dict.fromkeys(wanted)
        }

    def change(rows: EncodedRows, is_trained_on: bool) -> EncodedRows:
        ways = (False, True) if flip and is_trained_on else (False,)
        return dataclasses.replace(rows, views=tuple(shards[rows.pictures.store, w] for w in ways))

    store, first = wanted[0][0], shards[wanted[0]]
    height, width, channels = first.shape
    some = first.arrays.padded(spread(len(store.pixels), 64), 2)[0]
    line = (
        f"Latents of {height} x {width} with {channels} channels, from an {autoencoder.kind}; "
        f"root mean square about {np.sqrt(np.square(some).sum(1).mean()):.2g}"
    )
    return dataclasses.replace(
        _with_rows(found, change),
        sizes=dataclasses.replace(
            found.sizes, shape=(height, width, channels), autoencoder=autoencoder.fingerprint
        ),
        summary=[*found.summary, line],
    )


def _with_embeddings(
    found: DiffusionData, encoder: TextEncoder, limit: int, may_cut: bool
) -> DiffusionData:
    tasks = [*found.train.values(), *found.val.values()]
    stores = list(dict.fromkeys(rows.pictures.store for rows in tasks))
    with running_on(_card()) as run:
        shards = {store: caption_shards(run, encoder, limit, store) for store in stores}
        empty = prompt_shards(run, encoder, limit, [""])
    if cut := sum(one.cut for one in shards.values()):
        count = sum(len(store.texts) for store in stores)
        tell_of_cut(f"{cut} of {count} distinct captions", limit, may_cut)
    length, [width] = max(one.longest for one in (empty, *shards.values())), empty.shape

    def change(rows: EncodedRows, _: bool) -> EncodedRows:
        return dataclasses.replace(rows, texts=shards[rows.pictures.store], text_length=length)

    return dataclasses.replace(
        _with_rows(found, change),
        sizes=dataclasses.replace(
            found.sizes, text_length=length, text_width=width, text_encoder=encoder.fingerprint
        ),
        summary=[*found.summary, f"Text embeddings of {length} x {width}, from a {encoder.kind}"],
        unconditional={name: rows[0] for name, rows in empty.padded([0], length).items()},
    )
