"""The shape of a transformer, and the checks that its sizes fit each other and the mesh."""

import dataclasses
import math
from typing import Literal, get_args

from jaxtrain.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """The shape of a `Transformer`. The defaults are Llama's.

    Attributes:
        max_len: the longest context, in tokens.
        num_kv_heads: key and value heads, each shared by a group of query heads. Default: all.
        head_dim: the width of one head. Default: `d_model / num_heads`.
        activation: `gelu` is exact; `gelu_tanh` is GPT-2's approximation.
        qk_norm: RMSNorm on each head's queries and keys, before rotation.
        bias: biases in the blocks' linear layers and in LayerNorm. The output has none.
        dropout: on the embeddings and on each residual branch, never on attention weights.
        init_std: of the initial weights; residual outputs get `init_std / sqrt(2 * num_layers)`.
        qkv_bias: biases on queries, keys and values even without `bias`, as in Qwen2.
        rope_scaling: Llama 3's `(factor, low, high, trained length)`. Frequencies that turn fewer
            than `low` times in that length are slowed by `factor`; those above `high` are kept.
        attention: the kernel. `auto` takes cuDNN on a GPU and splash on a TPU where they apply.
        remat: keeps only each block's input for the backward pass, and computes the rest again.
        scan_layers: compiles one block for all layers. The stored weights are the same.

    Raises:
        ConfigError: a value is out of range or does not fit another.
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
    activation: Literal["swiglu", "gelu", "gelu_tanh", "relu2"] = "swiglu"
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
        def require(holds: bool, name: str, advice: str) -> None:
            if not holds:
                raise ConfigError(f"model.{name} is {getattr(self, name)!r}, but {advice}.")

        sizes = ["vocab_size", "max_len", "d_model", "num_heads", "num_layers", "d_ff"]
        sizes += [name for name in ("num_kv_heads", "head_dim") if getattr(self, name) is not None]
        for name in sizes:
            require(getattr(self, name) >= 1, name, "it must be 1 or more")
        for name in ("norm_eps", "rope_theta", "init_std"):
            require(0 < getattr(self, name) < math.inf, name, "it must be a number above 0")
        if (scaling := self.rope_scaling) is not None:
            object.__setattr__(self, "rope_scaling", tuple(scaling))  # JSON gives a list.
            is_sound = len(scaling) == 4 and min(scaling) > 0 and scaling[1] < scaling[2]
            require(
                is_sound, "rope_scaling", "it must be [factor, low, high, length], with low < high"
            )
        require(0 <= self.dropout < 1, "dropout", "it must be at least 0 and below 1")
        for name in ("positions", "norm", "activation", "attention"):
            choices = get_args(TransformerConfig.__annotations__[name])
            require(getattr(self, name) in choices, name, f"the choices are {', '.join(choices)}")

        step = 2 if self.positions == "rotary" else 1
        even = " into heads of even width, for rotary positions" if step == 2 else ""
        if self.head_dim is None:
            unit = step * self.num_heads
            counts = _divisors(self.d_model // step) if self.d_model % step == 0 else ""
            require(
                self.d_model % unit == 0,
                "num_heads",
                f"it must divide model.d_model ({self.d_model}){even}. Set model.d_model to "
                f"{-(-self.d_model // unit) * unit}"
                + (f", or model.num_heads to one of {counts}" if counts else ""),
            )
        require(
            self.head_width % step == 0,
            "head_dim",
            f"rotary positions need an even width, such as {self.head_width + 1}",
        )
        require(
            self.num_heads % self.kv_heads == 0,
            "num_kv_heads",
            f"it must divide model.num_heads ({self.num_heads}). "
            f"Use one of {_divisors(self.num_heads)}",
        )


def _divisors(number: int) -> str:
    return ", ".join(str(n) for n in range(1, min(number, 128) + 1) if number % n == 0)
