"""Turns an exported folder into one GGUF file, which llama.cpp runs, a tensor at a time."""

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.errors import ConfigError
from jaxtrain.models.weights import shapes_in
from jaxtrain.pretrained import hub
from jaxtrain.pretrained.families import FAMILIES
from jaxtrain.pretrained.gguf_model import gguf_model, tensor_name
from jaxtrain.pretrained.gguf_vocabulary import refusal, vocabulary_keys
from jaxtrain.pretrained.source import open_source
from jaxtrain.pretrained.tokenizer_files import tokenizer_in
from jaxtrain.pretrained.weights import read_model

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}
_BLOCK = 32
"""Q8_0 has one scale for so many weights of a row."""


def require_gguf() -> Any:
    """The `gguf` package. Raises a ConfigError if it is not installed."""
    try:
        import gguf
    except ImportError:
        raise ConfigError("A GGUF file needs gguf. Run: pip install 'jaxtrain[gguf]'") from None
    return gguf


def write_gguf(folder: Path, file: Path, dtype: str) -> str:
    """Writes the model in `folder`, with its matrices in `dtype`. Says what opens the file.

    Raises:
        ConfigError: llama.cpp would compute something else, or split text in another way.
    """
    gguf, config = require_gguf(), hub.read_json(folder / "config.json")
    if not any(x.model_type == config.get("model_type") and not x.vision for x in FAMILIES):
        raise refusal("only a language model of text alone is written")
    if (tokenizer := tokenizer_in(folder)) is None:
        raise refusal("the model has no tokenizer, which llama.cpp needs")
    source = open_source(folder)
    shape = source.architecture.shape
    size = min(shape.vocab_size, tokenizer.vocab_size)  # llama.cpp would sample the padding too.
    model = gguf_model(shape, size, config.get("jaxtrain_seq_len") or 0)
    template = hub.read_json(folder / "tokenizer_config.json").get("chat_template")
    keys = vocabulary_keys(tokenizer, template or tokenizer.settings.get("chat_template"), size)
    keys = {f"{model.architecture}.{key}": value for key, value in model.keys.items()} | keys

    read, shapes = read_model(source), shapes_in(source.architecture.bare_model())
    with contextlib.closing(gguf.GGUFWriter(file, model.architecture)) as writer:
        prefix = "ALL" if dtype == "float32" else "MOSTLY"
        writer.add_file_type(gguf.LlamaFileType[f"{prefix}_{_TYPES[dtype]}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in keys.items():
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind.UINT32 if type(value) is int else kind)
        for name, value in model.constants.items():
            writer.add_tensor_info(name, value.shape, value.dtype, value.nbytes)
        kinds = {}
        for path, ours in shapes.items():
            theirs = model.tensor(path, np.empty(ours, np.int8)).shape
            kinds[path] = kind = gguf.GGMLQuantizationType[_type_of(theirs, dtype)]
            length = math.prod(gguf.quant_shape_to_byte_shape(theirs, kind))
            writer.add_tensor_info(tensor_name(path), theirs, np.dtype("f4"), length, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for value in model.constants.values():
            writer.write_tensor_data(value)
        for path, kind in kinds.items():
            value = model.tensor(path, np.asarray(read(path), np.float32))
            writer.write_tensor_data(gguf.quantize(np.ascontiguousarray(value), kind))
    return f"llama.cpp opens it as a model of type {model.architecture}, in {_TYPES[dtype]}"


def _type_of(shape: tuple[int, ...], dtype: str) -> str:
    """llama.cpp wants norms and biases in float32, and quantizes only whole blocks."""
    if len(shape) == 1:
        return "F32"
    return "F16" if dtype == "q8_0" and shape[-1] % _BLOCK else _TYPES[dtype]
