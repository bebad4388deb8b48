"""Formulas over canonical tensors. They are data: the writer evaluates them, and the verifier does so again.

Nothing is rounded to the output's dtype before the outermost formula has its value."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from shardflow.index.boxes import Shape
from shardflow.index.dtypes import DType


@dataclass(frozen=True, slots=True)
class Read:
    """A canonical tensor of one of the key map's operands. The first of those is the source."""

    part: str
    operand: int = 0


@dataclass(frozen=True, slots=True)
class Agreed:
    """Tensors that must be equal, and stay as they are."""

    reads: tuple[Read, ...]


@dataclass(frozen=True, slots=True)
class Sum:
    """In float64: each term times its weight, added in this order."""

    terms: tuple[tuple[float, Formula], ...]


@dataclass(frozen=True, eq=False)
class Statistic:
    """One number for each block of a matrix: its largest magnitude in float32, or its norm in float64."""

    kind: Literal["largest", "norm"]
    matrix: Formula
    shape: Shape
    """Of the matrix."""
    block: tuple[int, int]
    key: str
    """For messages."""

    @property
    def grid(self) -> tuple[int, int]:
        """The number of blocks along each axis."""
        return -(-self.shape[0] // self.block[0]), -(-self.shape[1] // self.block[1])


@dataclass(frozen=True, slots=True)
class Rescaled:
    """As DoRA does: a matrix times its magnitudes over its norms, in float64."""

    norms: Statistic
    magnitudes: Read


@dataclass(frozen=True, slots=True)
class Scales:
    """Each block's largest magnitude over e4m3's, rounded to a dtype. Zero becomes that dtype's epsilon."""

    largest: Statistic
    dtype: DType


@dataclass(frozen=True, slots=True)
class Quantised:
    """A matrix over its scales in float32, clamped to e4m3's range and rounded to it."""

    scales: Scales


Formula = Read | Agreed | Sum | Rescaled | Scales | Quantised
LARGEST_E4M3 = 448.0


def reads_of(formula: Formula) -> Iterator[Read]:
    match formula:
        case Read():
            yield formula
        case Agreed(reads):
            yield reads[0]
        case Sum(terms):
            for _, term in terms:
                yield from reads_of(term)
        case Rescaled(norms, magnitudes):
            yield from (*reads_of(norms.matrix), magnitudes)
        case Scales(largest) | Quantised(Scales(largest)):
            yield from reads_of(largest.matrix)
