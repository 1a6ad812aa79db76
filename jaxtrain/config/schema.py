"""Every config key, with its type, marks and default. `docs/reference/config.md` explains each."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from jaxtrain.config.marks import Mark, Topic
from jaxtrain.config.values import (
    Count,
    Float,
    Fraction,
    Int,
    Interval,
    Mode,
    NonNegative,
    Positive,
    Share,
    Text,
    Whole,
)


class Section(BaseModel):
    """A group of keys. An unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    def given(self) -> dict[str, Any]:
        """The keys that the user has set, without those left null for the run to derive."""
        fields = type(self).model_fields
        return {
            name: value
            for name, value in self
            if name in self.model_fields_set
            and not (value is None and Mark.DERIVED in fields[name].metadata)
        }


class Settings(Section):
    """The base of a recipe's own settings, which are checked, stored, and fixed on resume.

    It is a frozen pydantic model. A recipe whose second parameter is annotated with a subclass gets
    `recipe_args` as one of those.

    Example:
        >>> class Smoothing(Settings):
        ...     amount: float = 0.1
        >>> def make(config, settings: Smoothing): ...  # recipe_args: {amount: 0.2}
    """


Weight = NonNegative | dict[Whole, NonNegative]
Column = Whole | Text


class Fields(Section):
    text: Column | list[Column] | None = None
    prompt: Column | list[Column] | None = None
    completion: Column | list[Column] | None = None
    chosen: Column | list[Column] | None = None
    rejected: Column | list[Column] | None = None
    messages: Column | list[Column] | None = None
    system: Column | list[Column] | None = None
    history: Column | None = None
    tools: Column | None = None


def _none_if_unset(fields: Fields | None) -> Fields | None:
    return fields if fields and fields.model_dump(exclude_none=True) else None


class Task(Section):
    path: Annotated[Text | list[Text], Mark.PATH]
    val_path: Annotated[Text | list[Text] | None, Mark.PATH] = None
    weight: Annotated[Weight, Mark.SCHEDULE] = 1.0
    encoding: Annotated[Text, Topic.TOKENIZER] = "auto"
    pad_id: Annotated[Whole | None, Topic.LANGUAGE] = 0
    dtype: Annotated[Text, Topic.LANGUAGE] = "auto"
    fields: Annotated[Fields | None, AfterValidator(_none_if_unset), Topic.TOKENIZER] = None
    task_field: Annotated[Column | None, Topic.LANGUAGE] = None
    task_weights: Annotated[dict[Text, Weight], Topic.LANGUAGE] = {}
    skip_bad: Annotated[bool, Topic.LANGUAGE] = False
    optional_answers: Annotated[bool, Topic.LANGUAGE] = False
    scores: Annotated[list[Text] | None, Topic.LANGUAGE] = None
    rewards: Annotated[list[Text] | None, Mark.FIXED, Topic.REWARD] = None
    ignore_image: Annotated[bool, Topic.LANGUAGE] = False
    image_root: Annotated[Text | None, Mark.PATH, Topic.VISION] = None
    image_field: Annotated[Text | None, Topic.VISION] = None
    caption_prompt: Annotated[Text, Topic.VISION] = "Describe the image."
    layout: Annotated[Literal["auto", "channels_first", "channels_last"], Topic.DENOISING] = "auto"
    latent_scale: Annotated[Positive, Topic.DENOISING] = 1.0
    unconditional: Annotated[Text | None, Mark.PATH, Topic.DENOISING] = None


class Data(Section):
    tasks: Annotated[dict[Text, Task], Mark.FIXED] = {}  # Their names, that is.
    val_fraction: Annotated[Fraction, Mark.FIXED] = 0.1
    strategy: Annotated[Literal["balanced", "round_robin", "random"], Mark.FIXED] = "balanced"
    temperature: Annotated[Float | None, Mark.FIXED] = None
    batch_size: Annotated[Count, Mark.FIXED] = 8
    seq_len: Annotated[Count | None, Mark.FIXED, Mark.DERIVED, Topic.TOKENIZER] = None
    truncate: bool = True
    stride: Annotated[Count | None, Mark.FIXED, Topic.LANGUAGE] = None
    pack: Annotated[bool, Mark.FIXED, Topic.LANGUAGE] = True
    shuffle: Annotated[bool, Mark.FIXED] = True
    drop_last: Annotated[bool, Mark.FIXED] = True
    workers: Whole = 0
    prefetch: Whole = 2
    image_size: Annotated[Count, Mark.FIXED, Topic.PICTURES] = 32
    channels: Annotated[Count | None, Mark.FIXED, Mark.DERIVED, Topic.DENOISING] = None
    flip: Annotated[bool, Mark.FIXED, Topic.PICTURES] = False


class Tokenizer(Section):
    kind: Annotated[Literal["bpe", "char", "byte"], Mark.FIXED, Topic.TOKENIZER] = "bpe"
    vocab_size: Annotated[Count, Mark.FIXED, Topic.TOKENIZER] = 4096
    path: Annotated[Text | None, Mark.PATH, Topic.TOKENIZER] = None
    add: Annotated[list[Text], Mark.FIXED, Topic.LANGUAGE] = []


class Lora(Section):
    rank: Annotated[Count, Mark.FIXED] = 8
    alpha: Annotated[Positive, Mark.FIXED] = 16.0
    targets: Annotated[Annotated[list[Text], Field(min_length=1)] | None, Mark.FIXED] = None
    dropout: Fraction = 0.0


class Model(Section):
    d_model: Annotated[Count, Mark.FIXED] = 128
    num_heads: Annotated[Count, Mark.FIXED] = 4
    num_layers: Annotated[Count, Mark.FIXED] = 4
    d_ff: Annotated[Count | None, Mark.FIXED, Mark.DERIVED] = None
    num_kv_heads: Annotated[Count | None, Mark.FIXED] = None
    head_dim: Annotated[Count | None, Mark.FIXED] = None
    vocab_size: Annotated[Count | None, Mark.FIXED, Mark.DERIVED, Topic.LANGUAGE] = None
    max_len: Annotated[Count | None, Mark.FIXED, Mark.DERIVED, Topic.LANGUAGE] = None
    positions: Annotated[Literal["rotary", "learned"], Mark.FIXED, Topic.LANGUAGE] = "rotary"
    norm: Annotated[Literal["rmsnorm", "layernorm"], Mark.FIXED] = "rmsnorm"
    activation: Annotated[Literal["swiglu", "geglu", "gelu", "gelu_tanh", "relu2"], Mark.FIXED] = (
        "swiglu"
    )
    qk_norm: Annotated[bool, Mark.FIXED] = False
    tie_embeddings: Annotated[bool, Mark.FIXED, Topic.LANGUAGE] = True
    bias: Annotated[bool, Mark.FIXED] = False
    dropout: Fraction = 0.0
    norm_eps: Annotated[Positive, Mark.FIXED] = 1e-5
    rope_theta: Annotated[Positive, Mark.FIXED, Topic.LANGUAGE] = 10000.0
    init_std: Annotated[Positive, Mark.FIXED] = 0.02
    attention: Literal["auto", "portable", "cudnn", "splash"] = "auto"
    remat: bool = False
    scan_layers: bool = False
    qkv_bias: Annotated[bool, Mark.FIXED] = False
    rope_scaling: Annotated[list[Positive] | None, Mark.FIXED, Topic.LANGUAGE] = None
    rope_kind: Annotated[Literal["llama3", "linear", "yarn"], Mark.FIXED, Topic.LANGUAGE] = "llama3"
    window: Annotated[Count | None, Mark.FIXED, Topic.LANGUAGE] = None
    logit_cap: Annotated[Positive | None, Mark.FIXED, Topic.LANGUAGE] = None
    variant: Annotated[dict[str, Any] | None, Mark.FIXED, Topic.LANGUAGE] = None
    pretrained: Annotated[Text | None, Mark.PATH_OR_HUB_NAME, Mark.FIXED, Mark.NOT_INHERITED] = None
    lora: Annotated[Lora | None, Mark.FIXED, Mark.NOT_INHERITED] = None
    freeze: Annotated[list[Text], Mark.FIXED, Mark.NOT_INHERITED] = []
    frozen_dtype: Annotated[Literal["bfloat16", "nf4"] | None, Mark.FIXED, Mark.NOT_INHERITED] = (
        None
    )
    keep_wide: Annotated[list[Text], Mark.FIXED, Mark.NOT_INHERITED] = []
    patch_size: Annotated[Count | None, Mark.FIXED, Mark.DERIVED, Topic.DENOISING] = None
    text_layers: Annotated[Count, Mark.FIXED, Topic.PICTURES] = 1


class Diffusion(Section):
    prediction: Annotated[Literal["flow", "v", "noise"], Mark.FIXED, Topic.DENOISING] = "flow"
    schedule: Annotated[
        Literal["cosine", "linear", "scaled_linear"] | None, Mark.FIXED, Topic.DENOISING
    ] = None
    caption_dropout: Annotated[Fraction, Topic.DENOISING] = 0.1
    autoencoder: Annotated[Text | None, Mark.PATH_OR_HUB_NAME, Topic.DENOISING] = None
    text_encoder: Annotated[Text | None, Mark.PATH_OR_HUB_NAME, Topic.DENOISING] = None


class Dpo(Section):
    beta: Annotated[Positive, Mark.FIXED, Topic.PREFERENCE] = 0.1


class Grpo(Section):
    rewards: Annotated[list[Text], Mark.FIXED, Topic.REWARD] = []
    weights: Annotated[dict[Text, Float], Mark.FIXED, Topic.REWARD] = {}
    group_size: Annotated[Count, Field(ge=2, le=4096), Mark.FIXED, Topic.REWARD] = 8
    beta: Annotated[NonNegative, Mark.FIXED, Topic.REWARD] = 0.0
    max_new_tokens: Annotated[Count, Topic.REWARD] = 256
    temperature: Annotated[Positive, Topic.REWARD] = 1.0


class Vlm(Section):
    max_size: Annotated[Count | None, Mark.FIXED, Topic.VISION] = None
    max_tiles: Annotated[Count | None, Mark.FIXED, Topic.VISION] = None
    train_encoder: Annotated[bool, Mark.FIXED, Topic.VISION] = False


class Optimizer(Section):
    name: Annotated[Literal["adamw", "sgd", "muon"], Mark.FIXED] = "adamw"
    lr: NonNegative = 2e-3
    weight_decay: NonNegative = 0.1
    decay_on: Literal["matrices", "all"] = "matrices"
    clip_norm: NonNegative | None = 1.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    eps: Positive = 1e-8
    momentum: Fraction | None = None
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: Annotated[Whole | None, Mark.DERIVED] = None
    decay_steps: Annotated[Count | None, Mark.DERIVED] = None
    min_lr_ratio: Share | None = None
    decay_fraction: Share = 0.2


class Train(Section):
    steps: Count | None = None
    epochs: Count | None = None
    accumulation: Count | None = None
    precision: Literal["auto", "float32", "fp32", "tf32", "bfloat16", "bf16"] = "auto"
    deterministic: bool = False
    ema_decay: Fraction | None = None
    ema_warmup: bool = False
    log_every: Interval = 50
    eval_every: Interval = "1 epoch"
    exact_match: Annotated[Whole, Topic.LANGUAGE] = 0
    max_answers: Annotated[Count | None, Topic.LANGUAGE] = None
    max_skipped: Count = 5
    tensorboard: bool = True
    trackers: list[Literal["wandb", "mlflow"]] = []
    progress_bar: bool = True

    @model_validator(mode="after")
    def _default_length(self) -> Self:
        if self.steps is self.epochs is None:  # It stays among the keys that are not `given`.
            self.__dict__["steps"] = 1000
            self.model_fields_set.discard("steps")
        return self

    @property
    def has_length(self) -> bool:
        """Whether `steps` or `epochs` has been set."""
        return bool(self.epochs or self.given().get("steps"))

    @property
    def matmul_precision(self) -> str | None:
        """JAX's name for it. Left alone, float32 products are TF32 on a GPU, bfloat16 on a TPU."""
        names = {"float32": "float32", "fp32": "float32", "tf32": "tensorfloat32"}
        return names.get(self.precision)


class Checkpoint(Section):
    every: Interval = "1 epoch"
    every_minutes: NonNegative = 10.0
    keep_last: Whole = 2
    keep_best: Whole = 1
    keep_every: Interval = 0
    monitor: Text | None = None
    mode: Mode | None = None


class EarlyStopping(Section):
    patience: Whole = 10
    min_delta: NonNegative = 0.0
    monitor: Text | None = None
    mode: Mode | None = None


class Samples(Section):
    every: Interval = 500
    count: Count = 4
    prompts: Annotated[Annotated[list[str], Field(min_length=1)] | None, Mark.AS_SPELLED] = None
    dir: Text | None = None
    format: Annotated[
        Literal["text", "completion", "chat"] | None, Mark.DERIVED, Topic.LANGUAGE
    ] = None
    max_new_tokens: Annotated[Count | None, Topic.LANGUAGE] = None
    temperature: Annotated[NonNegative, Topic.LANGUAGE] = 0.8
    top_k: Annotated[Count | None, Topic.LANGUAGE] = None
    top_p: Annotated[Annotated[Float, Field(gt=0, le=1)] | None, Topic.LANGUAGE] = None
    num_beams: Annotated[Count, Field(le=64), Topic.LANGUAGE] = 1
    no_repeat_ngram_size: Annotated[Whole, Field(le=64), Topic.LANGUAGE] = 0
    length_penalty: Annotated[Float, Topic.LANGUAGE] = 1.0
    early_stopping: Annotated[bool, Topic.LANGUAGE] = False
    guidance_scale: Annotated[NonNegative, Topic.DENOISING] = 2.0
    steps: Annotated[Count, Field(le=10_000), Topic.DENOISING] = 30
    decoder: Annotated[Text | None, Topic.LATENTS] = None
    encoder: Annotated[Text | None, Topic.LATENTS] = None


class Mesh(Section):
    data: Int = -1
    fsdp: Int = 1
    tensor: Int = 1

    @property
    def fewest_devices(self) -> int:
        """How many devices the mesh takes, with 1 for a size of -1."""
        return abs(self.data * self.fsdp * self.tensor) or 1


class Cpu(Section):
    tune: bool = True
    devices: Annotated[Count | None, Mark.DERIVED] = None


Purpose = Literal["train", "eval", "load"]


class Config(Section):
    """A whole config. A recipe of the user's gets this object."""

    recipe: Annotated[Text, Mark.FIXED] = "lm"
    recipe_args: dict[str, Any] = {}
    run_dir: Annotated[Text, Mark.PATH] = "runs/default"
    seed: Annotated[Whole, Mark.FIXED] = 0
    data: Data = Data()
    tokenizer: Tokenizer = Tokenizer()
    model: Model = Model()
    diffusion: Diffusion = Diffusion()
    dpo: Dpo = Dpo()
    grpo: Grpo = Grpo()
    vlm: Vlm = Vlm()
    optimizer: Optimizer = Optimizer()
    train: Train = Train()
    checkpoint: Checkpoint = Checkpoint()
    early_stopping: EarlyStopping | None = None
    samples: Samples = Samples()
    mesh: Mesh = Mesh()
    cpu: Cpu = Cpu()
    callbacks: list[dict[str, Any]] = []

    _purpose: Purpose = "train"

    @property
    def purpose(self) -> Purpose:
        """Why the recipe is called, so that it can skip work. It is no key, and is never stored.

        `train`: the data is needed, with its held-out part. `eval`: the model of `run_dir` is
        scored on the whole of each task. `load`: only that model is needed; its data may be gone.
        """
        return self._purpose

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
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

    def with_defaults(self, **sections: dict[str, Any]) -> Self:
        """Like `changed`, but keys that are set already keep their values."""
        updates = {}
        for name, defaults in sections.items():
            section = getattr(self, name)
            updates[name] = section.model_validate(defaults | section.given())
        return self.model_copy(update=updates)

    def with_purpose(self, purpose: Purpose) -> Self:
        """A copy with another `purpose`."""
        config = self.model_copy()
        config._purpose = purpose
        return config
