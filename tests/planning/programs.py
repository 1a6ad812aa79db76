"""What the tests read from a GPU's program."""

import importlib.metadata
import re

import numpy as np
import pytest

needs_compiler = pytest.mark.skipif(
    not any("cuda" in p.value for p in importlib.metadata.entry_points(group="jax_plugins")),
    reason="needs the plan extra",
)


def kernels(program):
    return [kernel for kernel, _ in program.executed()]


def collectives(program, kind):
    """The arrays that each collective of a kind takes."""
    return [
        array
        for kernel in kernels(program)
        if kernel.collective == kind
        for operand in kernel.operands
        for array in operand.results
    ]


def copies_of(program, dtype, shapes):
    """The kernels, products aside, that read a matrix of one of `shapes` or its transpose."""
    wanted = {(dtype, sides) for shape in shapes for sides in (shape, shape[::-1])}
    return [
        kernel
        for kernel in kernels(program)
        if kernel.opcode in ("fusion", "copy", "concatenate", "transpose")
        and any(array in wanted for operand in kernel.operands for array in operand.results)
    ]


def most_gathered_at_once(program):
    """The most bytes of all-gathers' results that are held at one time."""
    times = {kernel: time for time, kernel in enumerate(kernels(program))}
    last_use = {}
    for kernel, time in times.items():
        for operand in kernel.operands:
            while operand.opcode == "bitcast":
                operand = operand.operands[0]
            last_use[operand] = time
    changes = np.zeros(len(times) + 1)
    for array, end in last_use.items():
        source = array
        while source.opcode in ("get-tuple-element", "all-gather-done"):
            source = source.operands[0]
        if source.collective == "all-gather" and len(array.results) == 1:
            changes[times[source]] += array.bytes
            changes[end + 1] -= array.bytes
    return changes.cumsum().max()


def is_donated(program):
    """Whether each result takes an argument's place, but for scalars and the table of metrics."""
    aliased = re.search(r"input_output_alias=\{(.*?)\}, \w+=", program.text.partition("\n")[0])
    places = {int(n) for n in re.findall(r"\{(\d+)\}:", aliased.group(1))} if aliased else set()
    results = program.entry[-1].results
    return sum(array.size > 1 for n, array in enumerate(results) if n not in places) == 1
