"""`prepare`: from a config's tasks to a tokenizer and rows, for any command."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.data.files.listing import existing
from jaxtrain.data.files.remote import local_paths
from jaxtrain.data.images.shown import show_file
from jaxtrain.data.preparation.asked import Asked, with_prompt_rows
from jaxtrain.data.preparation.examples import Prompt, Questions
from jaxtrain.data.preparation.layout import RowLayout
from jaxtrain.data.preparation.packed import Packed
from jaxtrain.data.preparation.paired import Paired
from jaxtrain.data.preparation.pictured import Pictured, tiles_of
from jaxtrain.data.preparation.prompt_apart import PromptApart
from jaxtrain.data.preparation.prompts import passage_ids
from jaxtrain.data.preparation.spec import DEFAULT_SEQ_LEN, TaskSpec
from jaxtrain.data.preparation.tasks import (
    PreparedTasks,
    make_tokenizer,
    prepare_tasks,
    whole_tasks,
)
from jaxtrain.data.records.record import Record
from jaxtrain.data.text.token_rows import TokenRows
from jaxtrain.data.tokenizer.chat_template import PICTURE_KEY, Message
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.pretrained.tokenizer_files import tokenizer_in
from jaxtrain.recipes import builtin_data, same_data
from jaxtrain.recipes.origins import has_own_weights, weights_source
from jaxtrain.recipes.parts import suiting
from jaxtrain.recipes.parts.model import with_vision
from jaxtrain.recipes.parts.settings import with_model_defaults
from jaxtrain.recipes.parts.tokenizers import choose_tokenizer
from jaxtrain.recipes.sizes import mlp_width

Encode = Callable[[Record], Record]

# `_for_pictures` replaces the layout of `pictures`, since that needs the model and the tokenizer.
_LAYOUTS: dict[str, Any] = {
    "packed": Packed,
    "paired": Paired,
    "prompts": Asked,
    "pictures": Packed,
}


@dataclasses.dataclass(frozen=True)
class PreparedData:
    """What `prepare` gives, and `text_recipe` and `TextSampler` take.

    Attributes:
        config: with the sizes that the model and the data decide.
        tokenizer: None if all tasks are ready-made tokens.
    """

    config: Config
    tokenizer: Tokenizer | None
    layout: RowLayout
    encode: Encode | None = None
    prepared: PreparedTasks | None = None
    choices: Sequence[str] = ()

    @property
    def tasks(self) -> dict[str, Any]:
        """The training rows by task; none if `config.purpose` is `load`."""
        return self.prepared.train if self.prepared else {}

    @property
    def val_tasks(self) -> dict[str, Any]:
        """The validation rows of the tasks that have any."""
        return self.prepared.val if self.prepared else {}

    @property
    def sources(self) -> dict[str, str]:
        """For each task, the name of the config's task that it comes from."""
        return self.prepared.sources if self.prepared else {}

    @property
    def unused_fields(self) -> set[str]:
        """The names of the records' fields that are not read."""
        parts = self.prepared.parts.values() if self.prepared else ()
        return {name for train, _ in parts if train.records for name in train.records.unused}

    @property
    def questions(self) -> dict[str, Questions]:
        """The validation records that have a prompt, of the tasks that have any."""
        parts = self.prepared.parts if self.prepared else {}
        return {name: val.questions for name, (_, val) in parts.items() if val and val.questions}

    def prompt(self, given: str | Sequence[Message], images: Sequence[str] = ()) -> Prompt:
        """A text, or a chat so far, in the form that the rows give it. `images` are files."""
        config, layout, tokenizer = self.config, self.layout, self.require_tokenizer()
        if isinstance(given, str):
            given = layout.mark_pictures(given.replace("\r\n", "\n"), len(images))
        pictures = [show_file(file, existing(file)) for file in local_paths(images)]
        passage = layout.prompt_passage(tokenizer, given, config.samples.format, self.encode)
        ids = passage_ids(tokenizer, layout.spell_pictures(passage, pictures))
        if isinstance(given, str) and len(ids) + bool(pictures) > (config.model.max_len or 0):
            advice = "Ask about fewer pictures" if pictures else "Shorten it"
            raise ConfigError(
                f"The prompt {'and its pictures take' if pictures else 'takes'} {len(ids):,} "
                f"tokens, but the model's limit is {config.model.max_len:,}. {advice}."
            )
        return Prompt(ids, pictures=pictures, text=given if isinstance(given, str) else "")

    def tiles(self, prompts: Sequence[Prompt]) -> dict[str, np.ndarray]:
        """The `tiles` and the `tile_count` of prompts, as a batch of rows has them."""
        if not isinstance(layout := self.layout, Pictured):
            raise ConfigError('Only the layout "pictures" has tiles.')
        counts = [layout.count_tiles(prompt.ids) for prompt in prompts]
        most = max(1, *counts, *(rows.most_tiles for rows in self.tasks.values()))
        tiles = [tiles_of(prompt.pictures, layout.tiling, most)[:most] for prompt in prompts]
        return {"tiles": np.stack(tiles), "tile_count": np.array(counts, np.int32)}

    def require_tokenizer(self) -> Tokenizer:
        """The tokenizer, or a ConfigError that says how to get one."""
        if self.tokenizer is None:
            raise ConfigError(
                f"{self.config.run_dir} has no tokenizer. Copy the tokenizer.json that made its "
                "training tokens into that folder."
            )
        return self.tokenizer


def prepare(
    config: Config,
    encode: Encode | None = None,
    layout: Literal["packed", "paired", "prompts", "pictures"] = "packed",
) -> PreparedData:
    """Finds, indexes, splits, encodes, cuts and lays out the config's tasks, as far as needed.

    The tokenizer is the run's own, or that of `model.pretrained`, or else as the config says. Only
    the work that the cache lacks is done, and none if `config.purpose` is `load`.

    Args:
        encode: gives the `Record` to train on in place of each one that is read. It also gets each
            prompt that is sampled from, as a record whose answer is empty.
        layout: `packed` rows have `inputs`, `targets` and `mask`, each `[length]`, and under
            `data.pack` also `segment_ids` and `positions`. `paired` rows have those three as
            `[2, length]`, for `answer_logprobs`. Rows of `pictures` have one record each, with
            `tiles`, `uint8[count, side, side, 3]`, and the `tile_count` that is no padding. Rows
            of `prompts` have a `prompt`, `[length]`, its `prompt_length`, and a `record`: JSON text
            with its `task`, `source`, `prompt`, `references` and `fields`. It needs no answer.
    """
    if layout not in _LAYOUTS:
        raise ConfigError(f"layout is {layout!r:.40}. Use one of {', '.join(_LAYOUTS)}.")
    if layout != "packed":
        config = _with_own_rows(config, layout)
    config = with_model_defaults(config, pictures=layout == "pictures")
    same_data.check_unrecorded_tokenizer(config)
    specs = [] if config.purpose == "load" else _task_specs(config, encode)
    is_older = same_data.is_format_2(config)
    rows: RowLayout = _LAYOUTS[layout](as_format_2=is_older)
    split: dict[str, Any] = {"val_fraction": config.data.val_fraction, "seed": config.seed}
    if config.purpose == "train":
        how = config.tokenizer.model_dump(include={"kind", "vocab_size"}) | split
        train = functools.partial(make_tokenizer, specs, layout=rows, **how)
        tokenizer = choose_tokenizer(config, (lambda: None) if layout == "pictures" else train)
    else:
        tokenizer = tokenizer_in(config.run_dir)
    if layout == "pictures":
        tokenizer, rows = _for_pictures(config, tokenizer)
    is_raw = is_older or encode or config.samples.format == "completion"
    templated = bool(tokenizer and tokenizer.template and not is_raw)
    rows = dataclasses.replace(rows, templated=templated, as_format_2=is_older)
    data = PreparedData(config, tokenizer, rows, encode)
    if config.purpose == "load":
        return data
    is_new = not has_own_weights(config)
    fit = functools.partial(suiting.suited_rows, config, is_new)
    if config.purpose == "eval":
        vocab_size = config.model.vocab_size or 0
        whole = whole_tasks(specs, tokenizer, seq_len=fit, vocab_size=vocab_size, layout=rows)
        return dataclasses.replace(data, prepared=_with_prompts(whole, rows))

    prepared = prepare_tasks(specs, tokenizer, seq_len=fit, layout=rows, **split)
    prepared = _with_prompts(_with_stride(prepared, config.data.stride), rows)
    chosen = _with_data_sizes(config, prepared, templated)
    if is_new:
        chosen = suiting.with_shares_by_size(suiting.suited_length(chosen, prepared), prepared)
    _require_one_batch(chosen, prepared)
    choices = suiting.describe_choices(config, chosen)
    return dataclasses.replace(data, config=chosen, prepared=prepared, choices=choices)


def _with_own_rows(config: Config, layout: str) -> Config:
    config = config.with_defaults(data={"pack": False})
    if config.purpose == "train" and (config.data.pack or config.data.stride):
        key = "data.pack" if config.data.pack else "data.stride"
        raise ConfigError(f"With this recipe, each record has a row to itself. Leave {key} out.")
    return config.with_defaults(samples={"format": "chat"}) if layout == "pictures" else config


def _task_specs(config: Config, encode: Encode | None) -> list[TaskSpec]:
    specs = []
    for name, task in config.data.tasks.items():
        keys = task.model_dump(include={field.name for field in dataclasses.fields(TaskSpec)})
        keys |= {key: builtin_data.locate(keys[key]) for key in ("path", "val_path")}
        keys["answer_lists"] = config.purpose == "eval" or task.optional_answers
        keys["is_alone"] = len(config.data.tasks) == 1
        specs.append(TaskSpec(name, pack=config.data.pack, encode=encode, **keys))
    return specs


def _for_pictures(config: Config, tokenizer: Tokenizer | None) -> tuple[Tokenizer, Pictured]:
    """The tokenizer with a template that takes pictures, and the layout of the model's tiles."""
    model = with_vision(config, source := weights_source(config))
    name = source.name if source else config.run_dir
    if not (model and model.vision and model.tiling):
        raise ConfigError(f"{name} has no model that sees pictures.")
    if tokenizer is None:
        raise ConfigError(f"{name} has no tokenizer.json. Save its processor into that folder.")
    has_encoder = model.family.has_encoder
    if has_encoder and "bos_token" not in tokenizer.settings:
        raise ConfigError(f"The tokenizer of {name} has no bos_token. Save its processor there.")
    if not (has_encoder or isinstance(tokenizer.settings.get("chat_template"), str)):
        raise ConfigError(f"{name} has no chat template. Add one, as chat_template.jinja.")
    token, token_id = model.tiling.token, model.vision.token_id
    if tokenizer.encode(token) != [token_id]:
        raise ConfigError(
            f"The tokenizer of {name} does not read {token} as the model's image_token_id, "
            f"{token_id}. Correct one of them."
        )
    tokenizer = Tokenizer(tokenizer.to_json(), tokenizer.settings | {PICTURE_KEY: token})
    if has_encoder:
        start_ids = tuple((model.shape.variant or {})["start_ids"])
        return tokenizer, PromptApart(model.tiling, token_id, start_ids)
    return tokenizer, Pictured(model.tiling, token_id)


def _require_one_batch(config: Config, prepared: PreparedTasks) -> None:
    """The loader would refuse too, but cannot say why so many records are so few rows."""
    data, rows = config.data, sum(map(len, prepared.train.values()))
    records = sum(train.records.records for train, _ in prepared.parts.values() if train.records)
    if data.pack and data.drop_last and rows < data.batch_size and records > rows:
        raise ConfigError(
            f"The {records} training records pack into {rows} row(s), fewer than one batch of "
            f"{data.batch_size}. Set data.pack=false, or lower data.seq_len or data.batch_size."
        )


def _with_prompts(prepared: PreparedTasks, layout: RowLayout) -> PreparedTasks:
    if not isinstance(layout, Asked):
        return prepared
    return dataclasses.replace(prepared, parts=with_prompt_rows(prepared.parts))


def _with_stride(prepared: PreparedTasks, stride: int | None) -> PreparedTasks:
    """Overlapping training windows, for each task that is one running sequence."""
    parts = dict(prepared.parts)
    for name, rows in prepared.train.items():
        if stride and isinstance(rows, TokenRows) and rows.spans is None:
            if stride > rows.seq_len:
                raise ConfigError(
                    f"data.stride is {stride}, which would skip text. Use {rows.seq_len} or less."
                )
            strided = dataclasses.replace(rows, stride=stride)
            parts[name] = parts[name]._replace(
                train=dataclasses.replace(parts[name].train, rows=strided)
            )
    return dataclasses.replace(prepared, parts=parts)


def _with_data_sizes(config: Config, prepared: PreparedTasks, templated: bool) -> Config:
    """`config` with the values that the data decides."""
    vocab_size, seq_len = prepared.vocab_size, prepared.seq_len
    if config.tokenizer.add and config.model.pretrained:  # Its tables grow to hold them.
        config = config.changed(model={"vocab_size": max(config.model.vocab_size or 0, vocab_size)})
    model = config.model
    for key, least, what in (
        ("vocab_size", vocab_size, "the data's vocabulary has"),
        ("max_len", seq_len, "a row (data.seq_len) has"),
    ):
        if (given := getattr(model, key)) is not None and given < least:
            raise ConfigError(f"model.{key} is {given}, but {what} {least} tokens. Raise it.")
    is_fitted = not config.data.truncate and any(t.records for t, _ in prepared.parts.values())
    least_context = DEFAULT_SEQ_LEN if is_fitted else 0  # Room for longer prompts.
    commonest = _commonest_format(prepared)
    commonest = "chat" if templated and commonest == "completion" else commonest
    return config.changed(
        data={"seq_len": seq_len, "pack": prepared.pack},
        model={
            "vocab_size": model.vocab_size or vocab_size,
            "max_len": model.max_len or max(seq_len, least_context),
            "d_ff": mlp_width(config),
        },
        samples={"format": config.samples.format or commonest},
    )


def _commonest_format(prepared: PreparedTasks) -> str:
    """Among the records that have a prompt; without any, "text"."""
    formats = collections.Counter[str]()
    for train, _ in prepared.parts.values():
        formats.update(train.records.formats if train.records else {})
    return next((name for name, _ in formats.most_common() if name != "text"), "text")
