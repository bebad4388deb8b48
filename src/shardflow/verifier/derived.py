"""Blocks of tensors that follow from stored ones, and the elements of those that each rests on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardflow.index.dtypes import DType
from shardflow.index.schemes import WHOLE
from shardflow.index.tensors import Computed, Dequantised, LowRank, OnDisk
from shardflow.verifier.addressing import Box, Indices, StoredBlock, full_box, shape_of


@dataclass(frozen=True, slots=True)
class DerivedBlock:
    tensor: Computed
    box: Box
    operands: dict[str, tuple[Box, StoredBlock]]
    """By their roles, each with its box in its own tensor."""

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> Indices:
        return shape_of(self.box)


def derived_block(tensor: Computed, box: Box, find: Callable[[OnDisk, Box], StoredBlock]) -> DerivedBlock:
    return DerivedBlock(
        tensor, box, {role: (own, find(each, own)) for role, each, own in _needs(tensor, box)}
    )


def _needs(tensor: Computed, box: Box) -> Iterator[tuple[str, OnDisk, Box]]:
    if isinstance(tensor, Dequantised):
        yield from _slots(tensor, box)
    elif isinstance(tensor, LowRank):
        b, a = tensor.operands
        *experts, rows, columns = box
        ((first, last),), number = experts or [(0, 1)], tensor.shape[0] if experts else 1
        yield "B", b, (columns if tensor.transposed else rows, (0, b.shape[1]))
        yield (
            "A",
            a,
            (
                (first * a.shape[0] // number, last * a.shape[0] // number),
                rows if tensor.transposed else columns,
            ),
        )
    else:
        yield "vector", tensor.operands[0], box[tensor.axis : tensor.axis + 1]


def _slots(tensor: Dequantised, box: Box) -> Iterator[tuple[str, OnDisk, Box]]:
    """From the element that covers the box's first value, to the one that covers its last."""
    sides = box[-2:][::-1] if tensor.scheme.transposed else box[-2:]
    for slot, operand in zip(tensor.scheme.slots, tensor.operands, strict=True):
        if slot.role in ("shape", "order", "activations"):
            continue
        needed = list(full_box(operand.shape))
        if slot.grain != (WHOLE, WHOLE):
            needed[: len(box) - 2] = box[:-2]
        for axis, ((start, stop), grain) in enumerate(zip(sides, slot.grain, strict=True), len(box) - 2):
            if grain != WHOLE:
                needed[axis] = start // grain, (stop - 1) // grain + 1
        yield slot.role, operand, tuple(needed)
