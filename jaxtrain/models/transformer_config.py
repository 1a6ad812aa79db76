"""The shape of a transformer, and the checks that its sizes fit each other and the mesh."""

import dataclasses
import json
import math
from typing import Any, Literal, NamedTuple, get_args

from jaxtrain.errors import ConfigError

_SCALINGS = {
    "llama3": "factor, low, high, length",
    "linear": "factor",
    "yarn": "factor, low, high, length, gain",
}


class Rotary(NamedTuple):
    """How the first `width` features of a head are rotated. See `TransformerConfig.rope_scaling`.

    If `turning` is given, only so many of their frequencies, the highest, are not zero.
    """

    width: int
    theta: float
    scaling: tuple[float, ...] | None = None
    kind: str = "llama3"
    turning: int | None = None


class Variant(dict[str, Any]):
    """Settings that only one family reads. It hashes by content, so it must not be changed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, sort_keys=True))


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """The shape of a `Transformer`. The defaults are Llama's.

    Attributes:
        vocab_size: token ids are 0 to `vocab_size - 1`.
        max_len: the longest context, in tokens.
        d_model: the width of the embeddings and of the residual stream.
        num_heads: query heads in each block.
        num_layers: the number of blocks.
        d_ff: the MLP's inner width.
        num_kv_heads: key and value heads, each shared by a group of query heads. Default: all.
        head_dim: the width of one head. Default: `d_model / num_heads`.
        positions: `rotary` rotates queries and keys; `learned` adds a `[max_len, d_model]` table.
        norm: before attention, before the MLP and after the last block.
        activation: the MLP's. `gelu` is exact, and `gelu_tanh` GPT-2's approximation. `swiglu`
            and `geglu` have a gate, of SiLU and of `gelu_tanh`.
        qk_norm: RMSNorm on each head's queries and keys, before rotation.
        tie_embeddings: the output matrix is the transposed token table.
        bias: biases in the blocks' linear layers and in LayerNorm. The output has none.
        dropout: on the embeddings and on each residual branch, never on attention weights.
        norm_eps: added to a norm's variance.
        rope_theta: the base of the rotary frequencies.
        init_std: of the initial weights; residual outputs get `init_std / sqrt(2 * num_layers)`.
        qkv_bias: biases on queries, keys and values even without `bias`, as in Qwen2.
        rope_scaling: for Llama 3, `(factor, low, high, trained length)`. Frequencies that turn
            fewer than `low` times in that length are slowed by `factor`; those above `high` are
            kept. For `linear`, `(factor,)`, which slows all. For `yarn`, Llama 3's four and a gain
            on queries and keys.
        attention: the kernel. `auto` takes the fastest that passes a trial on the device.
        remat: keeps only each block's input for the backward pass, and computes the rest again.
        scan_layers: compiles one block for all layers, unless they have LoRA adapters. The stored
            weights are the same.
        rope_kind: which of those `rope_scaling` is.
        window: a position sees only so many positions, itself included.
        logit_cap: the logits are `logit_cap * tanh(x / logit_cap)`.
        variant: what a pretrained family whose layers differ, such as Gemma, builds them from.

    Raises:
        ConfigError: a value is out of range or does not fit another.

    Example:
        >>> TransformerConfig(256, 64, d_model=32, num_heads=2, num_layers=2, d_ff=64).head_width
        16
    """

    vocab_size: int
    max_len: int
    d_model: int
    num_heads: int
    num_layers: int
    d_ff: int
    num_kv_heads: int | None = None
    head_dim: int | None = None
    positions: Literal["rotary", "learned"] = "rotary"
    norm: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    activation: Literal["swiglu", "geglu", "gelu", "gelu_tanh", "relu2"] = "swiglu"
    qk_norm: bool = False
    tie_embeddings: bool = True
    bias: bool = False
    dropout: float = 0.0
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    init_std: float = 0.02
    qkv_bias: bool = False
    rope_scaling: tuple[float, ...] | None = None
    attention: Literal["auto", "portable", "cudnn", "splash"] = "auto"
    remat: bool = False
    scan_layers: bool = False
    rope_kind: Literal["llama3", "linear", "yarn"] = "llama3"
    window: int | None = None
    logit_cap: float | None = None
    variant: dict[str, Any] | None = None

    @property
    def is_gated(self) -> bool:
        """Whether the MLP has a gate."""
        return self.activation in ("swiglu", "geglu")

    @property
    def rotary(self) -> Rotary:
        """The rotation of a layer that has none of its own."""
        return Rotary(self.head_width, self.rope_theta, self.rope_scaling, self.rope_kind)

    @property
    def kv_heads(self) -> int:
        """`num_kv_heads`, or its default."""
        return self.num_kv_heads or self.num_heads

    @property
    def head_width(self) -> int:
        """`head_dim`, or its default."""
        return self.head_dim or self.d_model // self.num_heads

    def check_tensor_axis(self, size: int) -> None:
        """Raises a ConfigError unless the heads and the feed-forward layer split `size` ways."""
        if (common := math.gcd(self.kv_heads, self.d_ff)) % size:
            raise ConfigError(
                f"mesh.tensor is {size}, but it must divide the model's {self.num_heads} heads, "
                f"{self.kv_heads} key/value heads and d_ff of {self.d_ff}. "
                f"Set it to one of {_divisors(common)}."
            )

    def __post_init__(self) -> None:
        sizes = ["vocab_size", "max_len", "d_model", "num_heads", "num_layers", "d_ff"]
        optional = ("num_kv_heads", "head_dim", "window")
        sizes += [name for name in optional if getattr(self, name) is not None]
        for name in sizes:
            self._require(getattr(self, name) >= 1, name, "it must be 1 or more")
        capped = ["logit_cap"] if self.logit_cap is not None else []
        for name in ("norm_eps", "rope_theta", "init_std", *capped):
            self._require(0 < getattr(self, name) < math.inf, name, "it must be a number above 0")
        self._require(0 <= self.dropout < 1, "dropout", "it must be at least 0 and below 1")
        for name in ("positions", "norm", "activation", "attention", "rope_kind"):
            choices = get_args(TransformerConfig.__annotations__[name])
            self._require(
                getattr(self, name) in choices, name, f"the choices are {', '.join(choices)}"
            )
        if self.variant is not None:
            object.__setattr__(self, "variant", Variant(self.variant))
        self._check_scaling()
        self._check_heads()

    def _check_scaling(self) -> None:
        if (scaling := self.rope_scaling) is None:
            return
        object.__setattr__(self, "rope_scaling", tuple(scaling))  # JSON gives a list.
        form = _SCALINGS[self.rope_kind]
        advice = f"it must be [{form}]" + (", with low < high" if "low" in form else "")
        self._require(
            len(scaling) == len(form.split()) and min(scaling) > 0, "rope_scaling", advice
        )
        self._require(len(scaling) == 1 or scaling[1] < scaling[2], "rope_scaling", advice)

    def _check_heads(self) -> None:
        is_rotary = self.positions == "rotary"
        if self.head_dim is None:
            multiple = 2 if is_rotary else 1  # Rotation pairs up a head's features.
            unit = multiple * self.num_heads
            advice = f"it must divide model.d_model ({self.d_model})"
            if is_rotary:
                advice += " into heads of even width, for rotary positions"
            advice += f". Set model.d_model to {math.ceil(self.d_model / unit) * unit}"
            if self.d_model % multiple == 0:
                advice += f", or model.num_heads to one of {_divisors(self.d_model // multiple)}"
            self._require(self.d_model % unit == 0, "num_heads", advice)
        if is_rotary:
            advice = f"rotary positions need an even width, such as {self.head_width + 1}"
            self._require(self.head_width % 2 == 0, "head_dim", advice)
        self._require(
            self.num_heads % self.kv_heads == 0,
            "num_kv_heads",
            f"it must divide model.num_heads ({self.num_heads}). "
            f"Use one of {_divisors(self.num_heads)}",
        )

    def _require(self, holds: bool, name: str, advice: str) -> None:
        if not holds:
            raise ConfigError(f"model.{name} is {getattr(self, name)!r}, but {advice}.")


@dataclasses.dataclass(frozen=True)
class VisionShape:
    """An encoder of square tiles, and its connector.

    Attributes:
        blocks: the encoder's blocks.
        tile, patch: their sides, in pixels.
        merge: the connector makes one token of `merge` by `merge` patches.
        mean, std: normalise each channel of pixels that run from 0 to 255.
        token_id: stands in a row for each of a picture's vectors.
    """

    blocks: TransformerConfig
    tile: int
    patch: int
    merge: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    token_id: int

    @property
    def tokens_per_tile(self) -> int:
        """How many of a row's positions a tile takes."""
        return (self.tile // self.patch // self.merge) ** 2

    @property
    def features(self) -> tuple[int, int]:
        """The encoder's output for a tile: its patches, and their width."""
        return (self.tile // self.patch) ** 2, self.blocks.d_model


class DavitStage(NamedTuple):
    """A convolution of `patch`, `stride` and `padding`, and `depth` pairs of blocks."""

    width: int
    depth: int
    heads: int
    groups: int
    patch: int
    stride: int
    padding: int
    norm_first: bool
    inner: int


@dataclasses.dataclass(frozen=True)
class DavitShape:
    """As `VisionShape`, for a DaViT. Of `blocks`, only `remat` and `scan_layers` are read.

    Attributes:
        window: the side of the squares that attend among themselves.
        places, frames: the rows of the projector's tables of positions.
    """

    blocks: TransformerConfig
    stages: tuple[DavitStage, ...]
    tile: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    token_id: int
    window: int
    qkv_bias: bool
    places: int
    frames: int

    @property
    def side(self) -> int:
        """Of the square of patches that the last stage gives."""
        side = self.tile
        for stage in self.stages:
            side = (side + 2 * stage.padding - stage.patch) // stage.stride + 1
        return side

    @property
    def tokens_per_tile(self) -> int:
        """One for each patch, and one for their mean."""
        return self.side**2 + 1

    @property
    def features(self) -> tuple[int, int]:
        """The encoder's output for a tile: its patches, and their width."""
        return self.side**2, self.stages[-1].width


def block_config(**fields: Any) -> TransformerConfig:
    """A config for blocks alone, which read neither `vocab_size`, `max_len` nor `positions`."""
    return TransformerConfig(vocab_size=1, max_len=1, positions="learned", **fields)


def _divisors(number: int) -> str:
    return ", ".join(str(n) for n in range(1, min(number, 128) + 1) if number % n == 0)
