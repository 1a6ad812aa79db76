"""Where each of our parameters is in a Hugging Face checkpoint."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxtrain.models.pretrained.hub_config import OWN_FAMILY

_GPT2 = {
    "embed_tokens": "transformer.wte",
    "embed_positions": "transformer.wpe",
    "final_norm": "transformer.ln_f",
    "blocks": "transformer.h",
    "attention_norm": "ln_1",
    **dict.fromkeys("qkv", "attn.c_attn"),
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "head": "lm_head",
}
_LLAMA = {
    "embed_tokens": "model.embed_tokens",
    "final_norm": "model.norm",
    "blocks": "model.layers",
    "attention_norm": "input_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkv"},
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "head": "lm_head",
}
# Saved by some versions of `transformers`, though the config determines them.
DERIVED = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


class Tensor(NamedTuple):
    """One of their tensors: `parts` of ours joined along the last axis, then maybe transposed."""

    parts: list[str]
    transposed: bool


def their_tensors(family: str, ours: Iterable[str]) -> dict[str, Tensor]:
    """Their tensors by name, for our parameters' paths."""
    if family == OWN_FAMILY:
        return {path: Tensor([path], False) for path in ours}
    table = _GPT2 if family == "gpt2" else _LLAMA
    tensors: dict[str, Tensor] = {}
    # Sorted so that GPT-2's joined projection gets its parts in the order q, k, v.
    for path in sorted(ours, key=lambda path: ("/v/" in path, "/k/" in path)):
        *modules, leaf = path.split("/") if "/" in path else (path, "table")
        name = ".".join(
            [*(table.get(m, m) for m in modules), "bias" if leaf == "bias" else "weight"]
        )
        # GPT-2's blocks store `[in, out]`, as we do; every `nn.Linear` stores `[out, in]`.
        transposed = leaf == "kernel" and (family != "gpt2" or modules == ["head"])
        tensors.setdefault(name, Tensor([], transposed)).parts.append(path)
    return tensors
