"""What a name stands for: a run, a model or an adapter, wherever it is. Imports no JAX."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.config.sources import resolve
from jaxtrain.errors import ConfigError, as_given
from jaxtrain.pretrained import adapter, hub, own, quantized, towers
from jaxtrain.pretrained.families import (
    SAMPLING_KEYS,
    SEARCH_KEYS,
    Architecture,
    check_known_settings,
    family_named,
    unused_dropouts,
    without_towers,
)
from jaxtrain.pretrained.family import PREPROCESSOR, PROCESSOR, Family, Files
from jaxtrain.pretrained.tensor_files import find_tensors, read_tensor, weight_files
from jaxtrain.storage.paths import PathLike, as_path, is_remote
from jaxtrain.training.run_folder import is_run

ORIGIN = "pretrained.json"
"""In a run: the `base`, `family` and `generation` settings of what it began as."""
VISION = "vision.json"
"""In a run whose model sees pictures: the `files` of its `Architecture`."""

_LONGEST_ROW, _LONGEST_ROW_WITH_PICTURES = 512, 2048


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A run, a model's folder or a PEFT adapter. `open_source` gives one.

    What you may rely on is `name`, `folder`, `is_run`, `is_adapter`, `has_vision` and `config`.

    Attributes:
        name: as it was given.
        folder: where its files are. Those of a hub or of a bucket have been copied there.
    """

    name: str
    folder: Path
    revision: str | None = None
    checkpoint: str = "auto"

    @functools.cached_property
    def is_run(self) -> bool:
        """Whether it is a run folder."""
        return is_run(self.folder)

    @property
    def is_adapter(self) -> bool:
        """Whether it is a PEFT adapter."""
        return (self.folder / hub.ADAPTER_CONFIG).is_file()

    @property
    def is_ours(self) -> bool:
        """Whether it is a run, or an export of one."""
        return self.is_run or "jaxtrain_seq_len" in self._exported_keys

    @property
    def has_vision(self) -> bool:
        """Whether its model sees pictures."""
        return "vision_config" in self.files.get("config.json", {})

    def config(self, recipe: str) -> Config:
        """The config under which `recipe` opens a model's folder. An adapter counts as merged."""
        samples = {"format": self._exported_keys.get("jaxtrain_format"), **self._search}
        config = resolve({"recipe": recipe, **self.config_keys(), "samples": samples})
        if not self.is_adapter and (wide := self.wide_layers) is not None:
            keys = {"frozen_dtype": "nf4", "keep_wide": wide, "freeze": ["*blocks/*/kernel"]}
            config = config.changed(model=keys)
        return config.changed(data={"truncate": False})

    def config_keys(self) -> dict[str, Any]:
        """The shape and the length of a row that a model's folder brings."""
        shape = self.architecture.shape
        if not self.has_vision:
            check_known_settings(self.files["config.json"], self.name)
        longest = _LONGEST_ROW_WITH_PICTURES if self.has_vision else _LONGEST_ROW
        seq_len = self._exported_keys.get("jaxtrain_seq_len") or min(shape.max_len, longest)
        return {
            "model": own.shape_keys(shape),
            "data": {"seq_len": seq_len},
            "samples": self._search,
        }

    @property
    def _search(self) -> dict[str, Any]:
        """The keys of `samples` that a model with an encoder brings."""
        keys = SEARCH_KEYS if self.architecture.family.has_encoder else ()
        return {key: value for key, value in self.generation.items() if key in keys}

    def with_weights(self) -> "ModelSource":
        """The same, once its weights have been fetched too."""
        return open_source(self.name, weights=True, revision=self.revision)

    @functools.cached_property
    def base(self) -> "ModelSource":
        """The model that an adapter goes on. Any other source is its own."""
        if not self.is_adapter:
            return self
        adapter.unused_options(self.folder)  # Refuses before a download, not after it.
        name, revision = self._base_name()
        try:
            base = open_source(name, revision=revision)
            if not (base.folder / "config.json").is_file():
                raise ConfigError(f"{name} is {'a run' if base.is_run else 'an adapter too'}.")
        except ConfigError as error:
            raise ConfigError(
                f"The adapter {self.folder} needs its base: {error} If the base has moved, set "
                f"base_model_name_or_path in {hub.ADAPTER_CONFIG}."
            ) from None
        return base

    @functools.cached_property
    def files(self) -> Files:
        """Its `config.json` and its processor's files. A run keeps them only with a processor."""
        if self.is_run:
            return hub.read_json(self.folder / VISION)
        files = {"config.json": without_towers(hub.read_json(self.base.folder / "config.json"))}
        for name in (PREPROCESSOR, PROCESSOR) if "vision_config" in files["config.json"] else ():
            files[name] = hub.read_json(self.folder / name) or hub.read_json(
                self.base.folder / name
            )
        return files

    @property
    def family(self) -> Family | None:
        """That of its model; for a run, the one that it remembers, if any."""
        if self.files:
            return family_named(self.files["config.json"].get("model_type"), self.name)
        remembered = self.stored_origin.get("family")
        return family_named(remembered, self.name) if remembered else None

    @functools.cached_property
    def architecture(self) -> Architecture:
        """That of a model's folder, or of an adapter's base with room for its new tokens.

        As in `transformers`, a stored head that differs from the embedding is kept, whatever
        `config.json` says about tying them.
        """
        found = Architecture.read(self.files, self.name)
        if found.shape.tie_embeddings:
            [embedding] = found.family.tensors([f"{found.prefix}embed_tokens"])
            folder, prefix = self.base.with_weights().folder, found.family.optional_prefix
            stored = find_tensors(folder, prefix, [embedding])
            if hub.HEAD in stored and embedding in stored:
                head, table = read_tensor(*stored[hub.HEAD]), read_tensor(*stored[embedding])
                found = found.with_shape(tie_embeddings=np.array_equal(head, table))
        sizes = [id_ + 1 for id_ in adapter.new_tokens(self.folder)]
        return found.with_shape(vocab_size=max([found.shape.vocab_size, *sizes]))

    @property
    def wide_layers(self) -> list[str] | None:
        """If its blocks are at 4 bits, or an adapter's were: the layers that are not. Else None."""
        if self.is_run:
            return None
        if not quantized.is_nf4(self.files["config.json"]):
            return self._exported_keys.get("jaxtrain_keep_wide")
        model, stored = self.architecture, find_tensors(self.base.with_weights().folder, "", ())
        tensors = model.family.tensors(f"{path}/kernel" for path in model.linear_layers())
        wide = (tensor for name, tensor in tensors.items() if name + quantized.STATE not in stored)
        return [path.removesuffix("/kernel") for tensor in wide for path in tensor.parts]

    @property
    def unused_towers(self) -> list[str]:
        """The parts of its weights that lie outside the language model."""
        names = () if self.has_vision else find_tensors(self.base.with_weights().folder, "", ())
        return sorted(set(filter(None, map(towers.tower_of, names))))

    @property
    def stored_origin(self) -> dict[str, Any]:
        """What a run keeps of its own source."""
        return hub.read_json(self.folder / ORIGIN) if self.is_run else {}

    def as_origin(self) -> dict[str, Any]:
        """What a run that starts from this keeps of it, since it may go."""
        origin: dict[str, Any] = {"base": hub.Source(self.name)}
        if self.is_adapter:
            origin = {"base": self._base_name(), "new_tokens": adapter.new_tokens(self.folder)}
        family = self.family
        return origin | {"family": family and family.model_type, "generation": self.generation}

    @property
    def generation(self) -> dict[str, Any]:
        """How it asks to be sampled, and its special ids."""
        if self.is_run:
            return self.stored_origin.get("generation", {})
        config, file = self.files["config.json"], "generation_config.json"
        stated = hub.read_json(self.folder / file) or hub.read_json(self.base.folder / file)
        settings = {
            key: config.get(key) for key in hub.TOKEN_IDS + (() if stated else SAMPLING_KEYS)
        }
        settings = {key: x for key, x in [*settings.items(), *stated.items()] if x is not None}
        # With the first, `transformers` would take the file for a mere copy of `config.json`.
        for key in ("_from_model_config", "transformers_version"):
            settings.pop(key, None)
        return settings

    def unused_settings(self) -> dict[str, Any]:
        """The settings of a model or an adapter that jaxtrain neither follows nor refuses."""
        unused = unused_dropouts(self.files["config.json"]) | self.generation
        harmless: tuple[str, ...] = (
            *hub.TOKEN_IDS,
            "use_cache",
            "output_attentions",
            "output_hidden_states",
        )
        if self.architecture.family.has_encoder:
            harmless += (
                *SEARCH_KEYS,
                "decoder_start_token_id",
                "forced_bos_token_id",
                "forced_eos_token_id",
            )
        unused = {key: x for key, x in unused.items() if key not in harmless}
        return unused | adapter.unused_options(self.folder)

    @property
    def _exported_keys(self) -> dict[str, Any]:
        """Holds the keys that an export of ours adds, if the folder or its base is one."""
        return {**self.files["config.json"], **hub.read_json(self.folder / hub.ADAPTER_RECORD)}

    def _base_name(self) -> hub.Source:
        if (self.folder / "config.json").is_file() and weight_files(self.folder):
            return hub.Source(as_given(str(self.folder.absolute())))  # As in `transformers`.
        options = hub.read_json(file := self.folder / hub.ADAPTER_CONFIG)
        name, revision = options.get("base_model_name_or_path"), options.get("revision")
        if not (name and isinstance(name, str)):
            raise ConfigError(f"{file} names no base. Set base_model_name_or_path in it.")
        if os.path.exists(name):
            return hub.Source(os.path.abspath(name))
        return hub.Source(name, str(revision) if revision else None)


def usual_seq_len(config: Config) -> int | None:
    """The `data.seq_len` that later runs inherit: a default, if rows were only sized to records."""
    data, context = config.data, config.model.max_len
    return data.seq_len if data.truncate or data.pack or not context else min(context, _LONGEST_ROW)


def open_source(
    name: PathLike, *, weights: bool = False, revision: str | None = None
) -> ModelSource:
    """The run, model or adapter of a folder, a hub name or `gs://BUCKET/FOLDER`.

    `RUN/checkpoints/STEP`, or `latest` or `best` in place of the step, names one of a run's.

    Args:
        weights: whether a hub model's weights are fetched now, beside its configs and tokenizer.
        revision: a hub model's branch or commit.

    Raises:
        ConfigError: there is no such model, or the hub cannot be reached.
    """
    name, folder = os.fspath(name), as_path(name).expanduser()
    if is_run(folder):
        return ModelSource(name, folder)
    if folder.parent.name == "checkpoints" and is_run(folder.parent.parent):
        return ModelSource(name, folder.parent.parent, checkpoint=folder.name)
    # A bucket's files are fetched into one folder, so all come at once.
    files = hub.ALL_FILES if weights or is_remote(folder) else hub.SMALL_FILES
    found = hub.locate(name, files, revision)
    if not any((found / file).is_file() for file in hub.CONFIGS):
        problem = "has no config.json on the hub (for a subfolder, write OWNER/REPO/SUBFOLDER)"
        if is_remote(folder) or folder.exists():
            problem = "has no config.json or run.json"
        elif found == folder:
            problem = "does not exist"
        raise ConfigError(
            f"{name} {problem}. Give a run folder, the folder of a model or an adapter, or a hub "
            "name."
        )
    return ModelSource(name, found, revision)
