"""The values of a derived block. Every code is looked up in a table made from its format's definition."""

import functools
import math
from collections.abc import Mapping

import torch

from shardflow.errors import RequestError
from shardflow.index.schemes import WHOLE, Slot
from shardflow.index.tensors import Dequantised, LowRank
from shardflow.verifier.addressing import Box
from shardflow.verifier.arithmetic import torch_dtype
from shardflow.verifier.derived import DerivedBlock

_CODES_OF_SCALES = {"float8_e4m3fn": "e4m3", "float8_e8m0fnu": "e8m0", "uint8": "e8m0"}


def derived_values(block: DerivedBlock, bits: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """`bits` are its operands', by role."""
    tensor = block.tensor
    if isinstance(tensor, Dequantised):
        return _Matrix(tensor, block, bits).values()
    values = {role: bits[role].view(torch_dtype(held.dtype)) for role, (_, held) in block.operands.items()}
    if isinstance(tensor, LowRank):
        return _product(tensor, block.box, values["B"].double(), values["A"].double() * tensor.scale)
    vector = values["vector"]
    return (vector if tensor.axis else vector[:, None]).expand(block.shape)


def _product(tensor: LowRank, box: Box, b: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    if len(box) == 2:
        return (b @ a).T if tensor.transposed else b @ a
    experts = range(*box[0])
    products = [
        b[:, e :: tensor.shape[0]] @ rows for e, rows in zip(experts, a.chunk(len(experts)), strict=True)
    ]
    stacked = torch.stack(products) if len(products) > 1 else products[0][None]
    return stacked.swapaxes(1, 2) if tensor.transposed else stacked


def _small_float(code: int, exponent_bits: int, mantissa_bits: int) -> float:
    sign, rest = divmod(code, 1 << exponent_bits + mantissa_bits)
    exponent, mantissa = divmod(rest, 1 << mantissa_bits)
    fraction, bias = mantissa / (1 << mantissa_bits), (1 << exponent_bits - 1) - 1
    size = math.ldexp(1 + fraction, exponent - bias) if exponent else math.ldexp(fraction, 1 - bias)
    return -size if sign else size


def _values_of(byte: int, coding: str) -> list[float]:
    nibbles = byte % 16, byte // 16
    match coding:
        case "e4m3":
            return [math.nan if byte % 128 == 127 else _small_float(byte, 4, 3)]
        case "e8m0":
            return [math.nan if byte == 255 else math.ldexp(1, byte - 127)]
        case "e2m1":
            return [_small_float(nibble, 2, 1) for nibble in nibbles]
        case "uint4":
            return list(nibbles)
    return [byte - 256 if coding == "int8" and byte > 127 else byte]


@functools.cache
def _table(coding: str, device: torch.device) -> torch.Tensor:
    """The values of a byte are one element of it, so that one look finds them all."""
    table = torch.tensor([_values_of(byte, coding) for byte in range(256)], dtype=torch.float32, device="cpu")
    return table.view(torch.int64 if table.shape[1] == 2 else torch.int32).flatten().to(device)


def decoded(words: torch.Tensor, coding: str) -> torch.Tensor:
    """In float32, with all values of a word along the last axis."""
    octets = words.contiguous().as_strided([words.numel()], [1]).view(torch.uint8)
    found = _table(coding, words.device).index_select(0, octets.int())
    return found.view(torch.float32).reshape(*words.shape[:-1], -1)


def spread(grid: torch.Tensor, grain: tuple[int, int], sides: Box) -> torch.Tensor:
    """For each element of a box of a matrix, the grid's value that covers it, as far as broadcasting does not
    give that. The grid begins with the value for the box's first element."""
    for axis in (-1, -2):
        if grain[axis] not in (WHOLE, 1) and grid.shape[axis] > 1:
            skipped, length = sides[axis][0] % grain[axis], sides[axis][1] - sides[axis][0]
            if axis == -1 and grain[axis] <= length:
                grid = (
                    grid[..., None]
                    .expand(*grid.shape, grain[axis])
                    .flatten(-2)[..., skipped : skipped + length]
                )
            else:
                covering = torch.arange(skipped, skipped + length, device=grid.device) // grain[axis]
                grid = grid.index_select(axis, covering)
    return grid


class _Matrix:
    """A block of a quantised matrix, with the axes that its slots have."""

    def __init__(self, tensor: Dequantised, block: DerivedBlock, bits: Mapping[str, torch.Tensor]) -> None:
        self._tensor, self._scheme, self._block, self._bits = tensor, tensor.scheme, block, bits
        self._slots: dict[str, Slot] = {slot.role: slot for slot in tensor.scheme.slots}
        self._sides = block.box[-2:][::-1] if tensor.scheme.transposed else block.box[-2:]

    def values(self) -> torch.Tensor:
        values, scales = self._codes("values"), self._floats("scales")
        if "factor" in self._slots:
            scales = scales * self._floats("factor")
        if "divisor" in self._slots:
            scales = scales / self._floats("divisor")
        if "zeros" in self._slots:
            values -= self._for_each_value(self._codes("zeros") + self._scheme.zero)
        elif self._scheme.zero:
            values -= self._scheme.zero
        values *= self._for_each_value(scales)
        return values.swapaxes(-1, -2) if self._scheme.transposed else values

    def _codes(self, role: str) -> torch.Tensor:
        """Along a packed axis, only those of the block."""
        slot, words, (box, _) = self._slots[role], self._bits[role], self._block.operands[role]
        if slot.packed is None:
            return decoded(words, self._scheme.coding)
        words = words.reshape(*words.shape[:-2], -1) if slot.inner else words
        axis = slot.packed - 2
        values = decoded(words.swapaxes(axis, -1), self._scheme.coding)
        if places := self._scheme.places:
            by_word = values.reshape(*values.shape[:-1], -1, len(places))
            values = torch.stack([by_word[..., place] for place in places], -1).flatten(-2)
        start, stop = self._sides[axis]
        first = box[len(self._block.box) + axis][0] * slot.grain[axis]
        return values[..., start - first : stop - first].swapaxes(axis, -1)

    def _floats(self, role: str) -> torch.Tensor:
        bits, (_, held) = self._bits[role], self._block.operands[role]
        coding = _CODES_OF_SCALES.get(held.dtype.name)
        values = decoded(bits, coding) if coding else bits.view(torch_dtype(held.dtype)).float()
        return (
            self._scalar_of_each_row(values.flatten())
            if self._slots[role].grain == (WHOLE, WHOLE)
            else values
        )

    def _scalar_of_each_row(self, scalars: torch.Tensor) -> torch.Tensor:
        """Each covers an equal run of rows, counted on through a stack."""
        *stack, rows, columns = self._tensor.shape
        lengths = (*stack, columns if self._scheme.transposed else rows)
        row = torch.zeros((), dtype=torch.int64, device=scalars.device)
        for length, side in zip(lengths, (*self._block.box[:-2], self._sides[0]), strict=True):
            row = row[..., None] * length + torch.arange(*side, device=scalars.device)
        return scalars[row * len(scalars) // math.prod(lengths)][..., None]

    def _for_each_value(self, grid: torch.Tensor) -> torch.Tensor:
        """From one for each of the scales."""
        if "groups" not in self._slots:
            return spread(grid, self._slots["scales"].grain, self._sides)
        groups = self._bits["groups"].long()
        if int(groups.min()) < 0 or int(groups.max()) >= grid.shape[-2]:
            raise RequestError(
                f"a g_idx in {self._tensor.operands[0].file.url} names a group that its matrix does not have"
            )
        return grid.gather(-2, groups[..., None].expand(*groups.shape, grid.shape[-1]))
