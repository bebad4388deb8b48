"""Turning lazy trees into tensors: read each stored byte once, then slice, permute and cast on the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import einops
import torch

from shardflow import numerics
from shardflow.index import Box, Tensor, slices_in, with_axis
from shardflow.lazy import (
    Cast,
    Concat,
    Literal,
    Mean,
    Node,
    Rearrange,
    Slab,
    Slice,
    Stack,
    Transpose,
    Zeros,
    slices,
)
from shardflow.workspace import Workspace, carrier

_Leaves = dict[Slice, torch.Tensor]


def evaluate(workspace: Workspace, jobs: Sequence[tuple[Node, torch.Tensor]]) -> None:
    """Fill each tensor, which is on the device and of the node's carrier type."""
    leaves = _read(workspace, (leaf for node, _ in jobs for leaf in slices(node)))
    for node, out in jobs:
        _fill(node, out, leaves, workspace.device)


def _fill(node: Node, out: torch.Tensor, leaves: _Leaves, device: torch.device) -> None:
    match node:
        case Zeros():
            out.zero_()
        case Concat(parts, axis):
            pieces = torch.split(out, [part.shape[axis] for part in parts], axis)
            for part, piece in zip(parts, pieces, strict=True):
                _fill(part, piece, leaves, device)
        case Stack(parts):
            for part, piece in zip(parts, out.unbind(), strict=True):
                _fill(part, piece, leaves, device)
        case Transpose(source):
            _fill(source, out.t(), leaves, device)
        case _:
            out.copy_(_value(node, leaves, device))


def _value(node: Node, leaves: _Leaves, device: torch.device) -> torch.Tensor:
    match node:
        case Slice():
            return leaves[node]
        case Literal(data):
            return torch.frombuffer(bytearray(data), dtype=carrier(node.dtype)).view(node.shape).to(device)
        case Slab(source):
            return _value(source, leaves, device)[0]
        case Transpose(source):
            return _value(source, leaves, device).t()
        case Rearrange(source, pattern, sizes):
            return einops.rearrange(_value(source, leaves, device), pattern, **dict(sizes))
        case Cast(source, key):
            return numerics.cast(_value(source, leaves, device), source.dtype, node.dtype, key)
        case Mean(copies, key):
            values = [_value(copy, leaves, device) for copy in copies]
            return numerics.mean(values, copies[0].dtype, node.dtype, key)
    out = torch.empty(node.shape, dtype=carrier(node.dtype), device=device)
    _fill(node, out, leaves, device)
    return out


def _read(workspace: Workspace, leaves: Iterable[Slice]) -> _Leaves:
    """Neighbouring slices, such as all ranks' strips of the same rows, are read as one block."""
    wanted: dict[Tensor, set[Box]] = defaultdict(set)
    for leaf in leaves:
        wanted[leaf.stored].add(leaf.box)
    blocks = [(stored, *block) for stored, boxes in wanted.items() for block in join_boxes(boxes)]
    tensors = workspace.read([(stored.view(box), None) for stored, box, _ in blocks])
    return {
        Slice(stored, member): tensor if member == box else tensor[slices_in(member, box)]
        for (stored, box, members), tensor in zip(blocks, tensors, strict=True)
        for member in members
    }


def join_boxes(boxes: Iterable[Box]) -> list[tuple[Box, list[Box]]]:
    """Unite boxes that touch along one axis and agree on the others. No union holds an unwanted element."""
    groups = [(box, [box]) for box in boxes]
    for axis in reversed(range(len(groups[0][0]) if len(groups) > 1 else 0)):
        joined: list[tuple[Box, list[Box]]] = []
        for box, members in sorted(
            groups, key=lambda group: (with_axis(group[0], axis, 0, 0), group[0][axis])
        ):
            last = joined[-1][0] if joined else None
            if last and with_axis(last, axis, *box[axis]) == box and box[axis][0] <= last[axis][1]:
                joined[-1][1].extend(members)
                joined[-1] = (
                    with_axis(last, axis, last[axis][0], max(last[axis][1], box[axis][1])),
                    joined[-1][1],
                )
            else:
                joined.append((box, members))
        groups = joined
    return groups
