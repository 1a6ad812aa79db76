"""Reads the text of a program that XLA has optimized for a GPU."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.\-]+)")
_CALLED = re.compile(r"\b(?:calls|body|to_apply|(?:true|false)_computation)=%([\w.\-]+)")
_HOST_OPCODES = ("conditional", "infeed", "outfeed", "send", "recv")
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


class Array(NamedTuple):
    """An array's type, with XLA's name for its dtype, such as `bf16`."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits.group()) if bits else 8) // 8


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """One line of a program.

    Attributes:
        results: one array, or all those of a tuple.
        attributes: the rest of the line, after the operands.
        called: the instructions of the computations that it calls. Each ends with its result.
    """

    name: str
    opcode: str
    results: tuple[Array, ...]
    operands: tuple["Instruction", ...] = dataclasses.field(repr=False)
    attributes: str = dataclasses.field(repr=False)
    called: tuple["Instruction", ...] = dataclasses.field(repr=False)

    @property
    def bytes(self) -> int:
        """The size of its results."""
        return sum(array.bytes for array in self.results)

    def attribute(self, pattern: str) -> str | None:
        """The first group of a regular expression over the attributes."""
        found = re.search(pattern, self.attributes)
        return found.group(1) if found else None

    @property
    def library_call(self) -> str:
        """What a `custom-call` calls, such as `__cublas$gemm`. Otherwise empty."""
        return self.attribute(r'custom_call_target="([^"]*)"') or ""

    @property
    def turns(self) -> int | None:
        """How often a `while` runs its body, if the compiler knows."""
        count = self.attribute(r'"known_trip_count":\s*\{"n":\s*"(\d+)"')
        return None if count is None else int(count)

    @property
    def collective(self) -> str | None:
        """Its kind, such as `all-gather`, if it exchanges arrays between devices."""
        opcode = self.opcode.removesuffix("-start")
        return opcode if opcode in _COLLECTIVES else None

    @property
    def waits_for_host(self) -> bool:
        """Whether the card stands idle until the host has read a value or run some Python.

        It is the host that launches a GPU's kernels, so it must fetch the condition of a branch,
        and that of each turn of a loop whose length it does not know.
        """
        if self.opcode == "while":
            return self.turns is None
        return self.opcode in _HOST_OPCODES or "callback" in self.library_call


@dataclasses.dataclass(frozen=True)
class Program:
    """The result of a compiled function's `as_text()`."""

    text: str = dataclasses.field(repr=False)

    @functools.cached_property
    def entry(self) -> tuple[Instruction, ...]:
        """The instructions of the main computation, in the order in which they run."""
        computations: dict[str, dict[str, Instruction]] = {}
        current: dict[str, Instruction] = {}
        entry = current
        for line in self.text.splitlines():
            if start := _COMPUTATION.match(line):
                current = computations[start.group(2)] = {}
                entry = current if start.group(1) else entry
            elif parts := _INSTRUCTION.match(line):
                current[parts.group(1)] = _instruction(parts, current, computations)
        return tuple(entry.values())

    def executed(self) -> Iterator[tuple[Instruction, int]]:
        """Each instruction outside the fused kernels, and how often it runs.

        A loop of unknown length counts as one turn, and both sides of a branch count.
        """
        return _executed(self.entry, 1)

    def host_waits(self) -> list[Instruction]:
        """The places at which the card waits for the host."""
        return [found for found, _ in self.executed() if found.waits_for_host]


def _instruction(
    parts: re.Match[str],
    earlier: dict[str, Instruction],
    computations: dict[str, dict[str, Instruction]],
) -> Instruction:
    name, types, opcode, operands, attributes = parts.groups("")
    branches = re.search(r"branch_computations=\{(.*?)\}", attributes)
    called = _NAME.findall(branches.group(1)) if branches else _CALLED.findall(attributes)
    return Instruction(
        name,
        opcode,
        tuple(
            Array(dtype, tuple(int(size) for size in sizes.split(",") if size))
            for dtype, sizes in _ARRAY.findall(types)
        ),
        tuple(earlier[operand] for operand in _NAME.findall(operands)),
        attributes,
        tuple(inner for callee in called for inner in computations[callee].values()),
    )


def _executed(
    instructions: tuple[Instruction, ...], count: int
) -> Iterator[tuple[Instruction, int]]:
    for instruction in instructions:
        yield instruction, count
        if instruction.opcode in ("while", "conditional", "call", "async-start"):
            turns = instruction.turns
            yield from _executed(instruction.called, count * (1 if turns is None else turns))
