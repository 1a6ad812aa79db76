"""A paper estimate of a program's time, from the arithmetic and the bytes of each kernel."""

import collections
import math
import re
from collections.abc import Iterator

from jaxtrain.tools.planning.cards import Rates
from jaxtrain.tools.planning.program import Instruction, Program

KERNEL_SECONDS = 2e-6
"""What each kernel that is no product costs on top of its bytes."""

# These launch nothing themselves.
_FREE = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier"}
    | {"add-dependency", "while", "conditional", "call", "async-start", "partition-id"}
)
_PARTIAL_READS = ("dynamic-slice", "gather")


def estimate(program: Program, rates: Rates) -> dict[str, float]:
    """Milliseconds for `products`, `attention`, `collectives` and `other` kernels."""
    parts = dict.fromkeys(("products", "attention", "collectives", "other"), 0.0)
    for _, part, seconds in kernel_times(program, rates):
        parts[part] += 1000 * seconds
    return parts


def kernel_times(program: Program, rates: Rates) -> Iterator[tuple[Instruction, str, float]]:
    """Each kernel, the part of `estimate` that it counts to, and the seconds of all its runs."""
    for kernel, count in program.executed():
        if kernel.opcode in _FREE or kernel.opcode.endswith("-done"):
            continue
        moving = moved_bytes(kernel) / rates.memory
        if kernel.collective:
            part, seconds = "collectives", _sent_bytes(kernel) / rates.link + KERNEL_SECONDS
        elif "fmha" in kernel.library_call:
            part, seconds = "attention", _attention_flops(kernel) / rates.attention
        elif flops := _product_flops(kernel):
            part, seconds = "products", max(flops / _product_rate(kernel, rates), moving)
        else:
            part, seconds = "other", moving + KERNEL_SECONDS
        yield kernel, part, count * seconds


def moved_bytes(kernel: Instruction) -> int:
    """What a kernel reads and writes. Of an array that it indexes or updates, only that part."""
    if kernel.opcode != "fusion":
        results = kernel.results[:-1] if "cublas" in kernel.library_call else kernel.results
        written = sum(array.bytes for array in results or kernel.results)  # Not the workspace.
        return written + sum(operand.bytes for operand in kernel.operands)
    readers: dict[Instruction, list[Instruction]] = collections.defaultdict(list)
    for inner in kernel.called:
        for operand in inner.operands:
            readers[_behind_bitcasts(operand)] += [] if inner.opcode == "bitcast" else [inner]
    read = sum(
        min(x.bytes, sum(_read_bytes(x, reader) for reader in readers[x]))
        for x in kernel.called
        if x.opcode == "parameter"
    )
    root = kernel.called[-1]
    outputs = map(_behind_bitcasts, root.operands if root.opcode == "tuple" else [root])
    return read + sum((_update_of(output) or output).bytes for output in outputs)


def _behind_bitcasts(instruction: Instruction) -> Instruction:
    while instruction.opcode == "bitcast":
        instruction = instruction.operands[0]
    return instruction


def _update_of(instruction: Instruction) -> Instruction | None:
    """What an update in place writes into its first operand."""
    position = {"dynamic-update-slice": 1, "scatter": -1}.get(instruction.opcode)
    return None if position is None else instruction.operands[position]


def _read_bytes(array: Instruction, reader: Instruction) -> int:
    if _behind_bitcasts(reader.operands[0]) is not array:
        return array.bytes
    if reader.opcode == "dynamic-update-slice":
        return 0
    return reader.bytes if reader.opcode in _PARTIAL_READS else (_update_of(reader) or array).bytes


def _product_flops(kernel: Instruction) -> int:
    """Of a matrix product or a convolution, or of those that a kernel fuses."""
    if kernel.opcode == "fusion":
        return sum(map(_product_flops, kernel.called))
    if kernel.opcode == "dot" or "cublas" in kernel.library_call:
        axes = kernel.attribute(r'lhs_contracting_dim\w*"?[:=]\s*[\[{](.*?)[\]}]') or ""
        left = kernel.operands[0].results[0].shape
        depth = math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes))
        return 2 * kernel.results[0].size * depth
    if labels := kernel.attribute(r"dim_labels=(\S+?),"):
        # cuDNN's backward calls keep the forward call's labels, and move its three arrays about.
        arrays = [x.results[0] for x in (*kernel.operands[:2], kernel)]
        weights = arrays[2 if "BackwardFilter" in kernel.library_call else 1]
        is_forward = "Backward" not in kernel.library_call
        output = arrays[2 if is_forward else int("Filter" in kernel.library_call)]
        return 2 * output.size * weights.size // weights.shape[labels.split("_")[1].index("o")]
    return 0


def _product_rate(kernel: Instruction, rates: Rates) -> float:
    if kernel.operands[0].results[0].dtype not in ("f32", "f64"):
        return rates.products
    is_exact = "highest" in kernel.attributes.lower()
    return rates.float32_products if is_exact else rates.tf32_products


def _attention_flops(kernel: Instruction) -> float:
    """Two products forward and five backward, of which a causal mask spares half."""
    queries, keys = (operand.results[0] for operand in kernel.operands[:2])
    products = 5 if "Backward" in kernel.library_call else 2
    share = 0.5 if "CAUSAL" in kernel.attributes else 1
    return 2 * products * share * queries.size * keys.shape[1]


def _sent_bytes(kernel: Instruction) -> int:
    """About what each card sends in a ring: the whole array once, or twice to sum it everywhere."""
    given = sum(operand.bytes for operand in kernel.operands)
    if kernel.collective == "all-gather":
        return kernel.bytes - given if kernel.opcode.endswith("-start") else kernel.bytes
    return 2 * given if kernel.collective == "all-reduce" else given
