"""Which box of each of its operands a box of a computed tensor needs."""

from shardflow.index.boxes import Box, whole
from shardflow.index.schemes import WHOLE, Slot
from shardflow.index.tensors import Computed, Dequantised, LowRank, OnDisk


def operand_boxes(tensor: Computed, box: Box) -> list[tuple[OnDisk, Box]]:
    """Of a quantised matrix, only the slots that bear on its values."""
    if isinstance(tensor, Dequantised):
        stored = stored_box(tensor, box)
        slots = zip(tensor.scheme.slots, tensor.operands, strict=True)
        return [(each, _slot_box(slot, each, stored)) for slot, each in slots if slot.bears_on_values]
    if isinstance(tensor, LowRank):
        b, a = tensor.operands
        outputs, inputs = (box[-1], box[-2]) if tensor.transposed else box[-2:]
        first, last = box[0] if len(box) == 3 else (0, 1)
        rank = a.shape[0] // (tensor.shape[0] if len(box) == 3 else 1)
        return [(b, (outputs, (0, b.shape[1]))), (a, ((first * rank, last * rank), inputs))]
    return [(tensor.operands[0], (box[tensor.axis],))]


def stored_box(tensor: Dequantised, box: Box) -> Box:
    return (*box[:-2], box[-1], box[-2]) if tensor.scheme.transposed else box


def blocks_around(side: tuple[int, int], length: int) -> tuple[int, int]:
    """The blocks of this length that a stretch of an axis reaches into."""
    return side[0] // length, -(-side[1] // length)


def _slot_box(slot: Slot, tensor: OnDisk, stored: Box) -> Box:
    full, leading = whole(tensor.shape), stored[:-2]
    if slot.is_scalar:
        return full
    own = full[len(leading) :]
    sides = [
        side if grain == WHOLE else blocks_around(wanted, grain)
        for side, wanted, grain in zip(own, stored[-2:], slot.grain, strict=False)
    ]
    return (*leading, *sides, *own[2:])
