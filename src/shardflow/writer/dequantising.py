"""A box of a quantised matrix in float32, from the blocks of its slots that hold it."""

from collections.abc import Sequence

import torch

from shardflow.errors import RequestError
from shardflow.index.boxes import Box
from shardflow.index.dtypes import DType
from shardflow.index.schemes import WHOLE, Role, Scheme, Slot
from shardflow.index.tensors import Dequantised
from shardflow.planning.operand_boxes import stored_box
from shardflow.runtime.checks import Checks
from shardflow.writer.blockwise import apply_by_blocks
from shardflow.writer.numerics import torch_dtype


def dequantise(tensor: Dequantised, box: Box, blocks: Sequence[torch.Tensor], checks: Checks) -> torch.Tensor:
    """`blocks` are the bits of those slots that bear on its values."""
    scheme, stored = tensor.scheme, stored_box(tensor, box)
    slots = [
        (slot, each) for slot, each in zip(scheme.slots, tensor.operands, strict=True) if slot.bears_on_values
    ]
    bits = {slot.role: block for (slot, _), block in zip(slots, blocks, strict=True)}
    held: dict[Role, tuple[Slot, DType]] = {slot.role: (slot, each.dtype) for slot, each in slots}

    values = _decoded(_unpacked(bits["values"], scheme.slots[0], scheme, stored), scheme, checks)
    scales, block = _floats(bits["scales"], held["scales"][1], checks), scheme.block
    if held["scales"][0].is_scalar:
        scales, block = _per_row(scales, tensor, stored), (1, WHOLE)
    for role, operation in (("factor", torch.mul), ("divisor", torch.div)):
        if role in bits:
            scales = operation(scales, _per_row(bits[role].view(torch.float32), tensor, stored))
    zeros = None
    if "zeros" in bits:
        zeros = _unpacked(bits["zeros"], held["zeros"][0], scheme, stored).float() + scheme.zero
    if "groups" in bits and zeros is not None:
        groups = _checked_groups(bits["groups"], scales.shape[-2], tensor, checks)
        scales, zeros, block = scales.take_along_dim(groups, -2), zeros.take_along_dim(groups, -2), (1, 1)

    if zeros is not None:
        apply_by_blocks(torch.Tensor.sub_, values, zeros, block, stored[-2:])
    elif scheme.zero:
        values -= scheme.zero
    apply_by_blocks(torch.Tensor.mul_, values, scales, block, stored[-2:])
    return values.mT if scheme.transposed else values


def _unpacked(words: torch.Tensor, slot: Slot, scheme: Scheme, stored: Box) -> torch.Tensor:
    """One element for each code, and along the packed axis only those in the box."""
    if slot.packed is None:
        return words
    words = words.flatten(-2) if slot.inner else words
    width, axis = 8 if scheme.coding == "uint8" else 4, slot.packed - 2
    places = scheme.places or range(8 * words.itemsize // width)
    codes = [((words >> place * width) & (1 << width) - 1).to(torch.uint8) for place in places]
    start, stop = stored[axis]
    return (
        torch.stack(codes, axis).flatten(axis - 1, axis).narrow(axis, start % slot.grain[axis], stop - start)
    )


def _decoded(codes: torch.Tensor, scheme: Scheme, checks: Checks) -> torch.Tensor:
    """In new memory."""
    if scheme.coding == "e4m3":
        return _from_e4m3(codes, checks)
    if scheme.coding == "e2m1":  # its bits, put where float16 has them
        halves = (codes << 4).view(torch.int8).to(torch.int16).mul_(1 << 5).bitwise_and_(~0x71FF)
        return halves.view(torch.float16).float().mul_(1 << 14)
    return (codes.view(torch.int8) if scheme.coding == "int8" else codes).float()


def _from_e4m3(codes: torch.Tensor, checks: Checks) -> torch.Tensor:
    """By way of float16, which holds the same bits with another bias. torch's own cast is far slower."""
    halves = codes.view(torch.int8).to(torch.int16).mul_(1 << 7).bitwise_and_(~0x4000)
    values = halves.view(torch.float16).float().mul_(1 << 8)
    magnitudes = codes & 0x7F
    return (
        values
        if checks.holds(magnitudes.max() < 0x7F)
        else values.masked_fill_(magnitudes == 0x7F, torch.nan)
    )


def _floats(bits: torch.Tensor, dtype: DType, checks: Checks) -> torch.Tensor:
    if dtype.name == "float8_e4m3fn":
        return _from_e4m3(bits, checks)
    if dtype.size > 1:
        return bits.view(torch_dtype(dtype)).float()
    powers = (bits.int() << 23).clamp_min_(1 << 22).view(torch.float32)  # the least of them is subnormal
    return powers.masked_fill_(bits == 0xFF, torch.nan)


def _per_row(scalars: torch.Tensor, tensor: Dequantised, stored: Box) -> torch.Tensor:
    """There is one in all, one for each matrix of a stack, or one for each half of each."""
    leading, rows = tensor.shape[:-2], tensor.shape[-1 if tensor.scheme.transposed else -2]
    each = scalars.reshape(()).expand(*leading, 1) if scalars.numel() == 1 else scalars.reshape(*leading, -1)
    each = each[tuple(slice(*side) for side in stored[:-2])]
    halves = torch.arange(*stored[-2], device=each.device) // (rows // each.shape[-1])
    return each[..., halves, None]


def _checked_groups(groups: torch.Tensor, number: int, tensor: Dequantised, checks: Checks) -> torch.Tensor:
    within = groups.clamp(0, number - 1)
    if not checks.holds((within == groups).all()):
        raise RequestError(f"a g_idx in {tensor.file.url} names a group that its matrix does not have")
    return within.long()[..., None]
