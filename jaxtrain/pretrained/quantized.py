"""Reads the matrices that bitsandbytes has stored as NF4. Imports no JAX."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtrain.errors import ConfigError, DataError
from jaxtrain.pretrained.family import require
from jaxtrain.pretrained.tensor_files import Place, open_tensors

STATE = ".quant_state.bitsandbytes__nf4"
"""Ends the name of the tensor that describes a quantised matrix."""
COMPANIONS = (STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
"""End the names of all that is stored beside the matrix's codes."""

_BLOCK = 64


def is_nf4(config: Mapping[str, Any]) -> bool:
    """Whether a `config.json` says that its model is stored so. Any other way is refused."""
    if not (given := config.get("quantization_config")):
        return False
    is_ours = (
        isinstance(given, dict) and given.get("quant_method", "bitsandbytes") == "bitsandbytes"
    )
    is_ours = is_ours and given.get("load_in_4bit") and given.get("bnb_4bit_quant_type") == "nf4"
    try:
        require(bool(is_ours), "quantization_config", given)
    except ConfigError as error:
        raise ConfigError(f"{error} Of quantised weights, it reads bitsandbytes' NF4.") from None
    return True


def read_matrix(stored: Mapping[str, Place], name: str) -> np.ndarray:
    """The values of the quantised matrix `name`, in float32, as `[outputs, inputs]`.

    Each block holds a level of 1 or -1, so quantising them again gives the very same codes.
    """

    def part(suffix: str) -> np.ndarray:
        file, own_name = stored[name + suffix]
        with open_tensors(file) as tensors:
            return tensors.get_tensor(own_name).ravel()

    try:
        state, scales = json.loads(part(STATE).tobytes()), part(".absmax")
        if state["blocksize"] != _BLOCK:
            raise ValueError(f"its blocks have {state['blocksize']} values, and not {_BLOCK}")
        if "nested_blocksize" in state:  # The scales are quantised too, in 8 bits.
            outer = part(".nested_absmax").repeat(state["nested_blocksize"])[: len(scales)]
            scales = part(".nested_quant_map")[scales] * outer + np.float32(state["nested_offset"])
        size, codes, levels = math.prod(state["shape"]), part("").view(np.uint8), part(".quant_map")
        pairs = np.stack([levels.repeat(16), np.tile(levels, 16)], axis=1)
        values = pairs[codes].ravel()[:size]
        values *= scales.repeat(_BLOCK)[:size]
        return values.reshape(state["shape"])
    except (LookupError, ValueError, TypeError) as error:
        raise DataError(
            f"{stored[name][0]} holds {name} as NF4 that cannot be read: {error}."
        ) from None
