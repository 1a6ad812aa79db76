"""Every config key, with its type and its default. `docs/config.md` says what each means."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _interval(value: Any) -> Any:
    return [_one_interval(x) for x in value] if isinstance(value, list) else _one_interval(value)


def _one_interval(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():  # Such as 1e3.
        value = int(value)
    if not re.fullmatch(r"\d{1,12}\s*(steps?|epochs?)?", str(value).strip().lower()):
        raise ValueError("give a number of steps, 'N epochs', a list of both, or 0 for never")
    return value


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it must not hold a NUL character")
    return text


_Int = Annotated[int, BeforeValidator(_no_bool), Field(lt=2**31)]
_Float = Annotated[float, BeforeValidator(_no_bool)]
Count = Annotated[_Int, Field(ge=1)]
Whole = Annotated[_Int, Field(ge=0)]
Positive = Annotated[_Float, Field(gt=0)]
NonNegative = Annotated[_Float, Field(ge=0)]
Fraction = Annotated[_Float, Field(ge=0, lt=1)]
Share = Annotated[_Float, Field(ge=0, le=1)]
Interval = Annotated[Any, PlainValidator(_interval)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_no_nul)]
Mode = Literal["min", "max"]


class Section(BaseModel):
    """A group of keys. An unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


Weight = NonNegative | dict[Whole, NonNegative]
Column = Whole | Text


class Fields(Section):
    text: Column | list[Column] | None = None
    prompt: Column | list[Column] | None = None
    completion: Column | list[Column] | None = None
    messages: Column | None = None


def _none_if_unset(fields: Fields | None) -> Fields | None:
    return fields if fields and fields.model_dump(exclude_none=True) else None


class Task(Section):
    path: Text | list[Text]
    val_path: Text | list[Text] | None = None
    weight: Weight = 1.0
    encoding: Text = "auto"
    pad_id: Whole | None = 0
    dtype: Text = "uint16"
    fields: Annotated[Fields | None, AfterValidator(_none_if_unset)] = None
    task_field: Column | None = None
    task_weights: dict[Text, Weight] = {}
    skip_bad: bool = False
    ignore_image: bool = False
    layout: Literal["auto", "channels_first", "channels_last"] = "auto"
    latent_scale: Positive = 1.0
    unconditional: Text | None = None


class Data(Section):
    tasks: dict[Text, Task] = {}
    val_fraction: Fraction = 0.1
    strategy: Literal["balanced", "round_robin", "random"] = "balanced"
    temperature: _Float | None = None
    batch_size: Count = 8
    seq_len: Count | None = None
    stride: Count | None = None
    pack: bool = True
    shuffle: bool = True
    drop_last: bool = True
    workers: Whole = 0
    prefetch: Whole = 2
    image_size: Count = 32
    channels: Count | None = None


class Tokenizer(Section):
    kind: Literal["bpe", "char", "byte"] = "bpe"
    vocab_size: Count = 4096
    path: Text | None = None


class Lora(Section):
    rank: Count = 8
    alpha: Positive = 16.0
    targets: Annotated[list[Text], Field(min_length=1)] | None = None


class Model(Section):
    d_model: Count = 128
    num_heads: Count = 4
    num_layers: Count = 4
    d_ff: Count | None = None
    num_kv_heads: Count | None = None
    head_dim: Count | None = None
    vocab_size: Count | None = None
    max_len: Count | None = None
    positions: Literal["rotary", "learned"] = "rotary"
    norm: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    activation: Literal["swiglu", "gelu", "gelu_tanh", "relu2"] = "swiglu"
    qk_norm: bool = False
    tie_embeddings: bool = True
    bias: bool = False
    dropout: Fraction = 0.0
    norm_eps: Positive = 1e-5
    rope_theta: Positive = 10000.0
    init_std: Positive = 0.02
    attention: Literal["auto", "portable", "cudnn", "splash"] = "auto"
    remat: bool = False
    scan_layers: bool = False
    qkv_bias: bool = False
    rope_scaling: list[Positive] | None = None
    pretrained: Text | None = None
    lora: Lora | None = None
    freeze: list[Text] = []
    frozen_dtype: Literal["bfloat16"] | None = None
    patch_size: Count | None = None
    text_layers: Count = 1


class Diffusion(Section):
    prediction: Literal["flow", "v", "noise"] = "flow"
    schedule: Literal["cosine", "linear", "scaled_linear"] | None = None
    caption_dropout: Fraction = 0.1


class Optimizer(Section):
    name: Literal["adamw", "sgd", "muon"] = "adamw"
    lr: NonNegative = 2e-3
    weight_decay: NonNegative = 0.1
    decay_on: Literal["matrices", "all"] = "matrices"
    clip_norm: NonNegative | None = 1.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    eps: Positive = 1e-8
    momentum: Fraction | None = None
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: Whole | None = None
    decay_steps: Count | None = None
    min_lr_ratio: Share | None = None
    decay_fraction: Share = 0.2


class Train(Section):
    steps: Count | None = None
    epochs: Count | None = None
    accumulation: Count | None = None
    precision: Literal["auto", "float32", "fp32", "bfloat16", "bf16"] = "auto"
    ema_decay: Fraction | None = None
    ema_warmup: bool = False
    log_every: Interval = 50
    eval_every: Interval = "1 epoch"
    exact_match: Whole = 0
    max_skipped: Count = 5
    tensorboard: bool = True
    progress_bar: bool = True

    @model_validator(mode="before")
    @classmethod
    def _default_length(cls, given: Any) -> Any:
        is_open = isinstance(given, dict) and given.get("steps") is given.get("epochs") is None
        return {**given, "steps": 1000} if is_open else given


class Checkpoint(Section):
    every: Interval = "1 epoch"
    every_minutes: NonNegative = 10.0
    keep_last: Whole = 2
    keep_best: Whole = 1
    keep_every: Interval = 0
    monitor: Text | None = None
    mode: Mode = "min"


class EarlyStopping(Section):
    patience: Whole = 10
    min_delta: NonNegative = 0.0
    monitor: Text | None = None
    mode: Mode = "min"


class Samples(Section):
    every: Interval = 500
    count: Count = 4
    prompts: Annotated[list[str], Field(min_length=1)] | None = None
    dir: Text | None = None
    format: Literal["text", "completion", "chat"] | None = None
    max_new_tokens: Count = 100
    temperature: NonNegative = 0.8
    top_k: Count | None = None
    top_p: Annotated[_Float, Field(gt=0, le=1)] | None = None
    guidance_scale: NonNegative = 2.0
    steps: Annotated[Count, Field(le=10_000)] = 30
    decoder: Text | None = None
    encoder: Text | None = None


class Mesh(Section):
    data: _Int = -1
    fsdp: _Int = 1
    tensor: _Int = 1


class Cpu(Section):
    tune: bool = True
    devices: Count | None = None


_DIFFUSION_DEFAULTS: dict[str, dict[str, Any]] = {
    "data": {"batch_size": 32},
    "model": {"qk_norm": True},
    "optimizer": {"weight_decay": 0.0},
    "train": {"ema_decay": 0.999, "ema_warmup": True, "eval_every": 500},
    "checkpoint": {"every": 500},
}


class Config(Section):
    """A whole config. A recipe of the user's gets this object."""

    recipe: Text = "lm"
    recipe_args: dict[str, Any] = {}
    run_dir: Text = "runs/default"
    seed: Whole = 0
    data: Data = Data()
    tokenizer: Tokenizer = Tokenizer()
    model: Model = Model()
    diffusion: Diffusion = Diffusion()
    optimizer: Optimizer = Optimizer()
    train: Train = Train()
    checkpoint: Checkpoint = Checkpoint()
    early_stopping: EarlyStopping | None = None
    samples: Samples = Samples()
    mesh: Mesh = Mesh()
    cpu: Cpu = Cpu()
    callbacks: list[dict[str, Any]] = []

    @model_validator(mode="before")
    @classmethod
    def _recipe_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("recipe") != "diffusion":
            return given
        return given | {
            name: defaults | keys
            for name, defaults in _DIFFUSION_DEFAULTS.items()
            if isinstance(keys := given.get(name, {}), dict)
        }

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        is_built_in = self.recipe in ("lm", "diffusion")
        if not is_built_in and ":" not in self.recipe:
            raise ValueError(
                f"recipe is {self.recipe!r}. Use lm, diffusion, or module:function for your own"
            )
        if is_built_in and self.recipe_args:
            raise ValueError(f"recipe_args is for a recipe of your own; {self.recipe} takes none")
        if self.recipe == "diffusion" and self.model.lora:
            raise ValueError("model.lora is for recipe: lm. To train only a part, set model.freeze")
        for number, entry in enumerate(self.callbacks):
            if not isinstance(entry.get("target"), str):
                raise ValueError(f"callbacks.{number} needs a target, such as module:Class")
        return self

    def changed(self, **sections: dict[str, Any]) -> Self:
        """A copy with some keys set, as in `config.changed(data={"seq_len": 64})`."""
        updates = {
            name: getattr(self, name).model_copy(update=keys) for name, keys in sections.items()
        }
        return self.model_copy(update=updates)
