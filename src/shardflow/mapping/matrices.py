"""Finding a rank's quantised matrices: which tensors belong together, and whether their shapes agree."""

import math
import struct
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import lru_cache

from shardflow.index.boxes import Shape
from shardflow.index.dtypes import DType
from shardflow.index.entries import Rank
from shardflow.index.key_names import is_quantised_part
from shardflow.index.schemes import WHOLE, Role, Scheme, Slot
from shardflow.index.tensors import Dequantised, OnDisk, Tensor
from shardflow.layouts.table import Constant
from shardflow.wording import Problem, either


def with_matrices(rank: Rank, schemes: Sequence[Scheme], problems: list[Problem]) -> Rank:
    """Each quantised matrix under its plain key, in its values' place, and without its other tensors."""
    matrices: dict[str, tuple[str, Tensor]] = {}
    claimed: set[str] = set()
    for key in rank:
        readings = list(_readings(rank, key, schemes))
        fitting = [(name, matrix) for name, _, matrix in readings if isinstance(matrix, Dequantised)]
        if len({matrix.scheme for _, matrix in fitting}) == 1:
            matrices[key] = name, matrix = fitting[0]
            claimed.update(slot.key_for(name) for slot in matrix.scheme.slots)
        elif readings:
            names = either(matrix.scheme.name for _, matrix in fitting) if fitting else ""
            faults = "; ".join(str(fault) for _, _, fault in readings)
            problems.append((key, f"its shapes fit {names} alike" if fitting else faults))
            claimed.update(slot.key_for(name) for name, scheme, _ in readings for slot in scheme.slots)
    modules = {name.removesuffix("weight") for name, _ in matrices.values()}
    problems += [
        (
            key,
            f"{tensor.dtype} {list(tensor.shape)} has no meaning in {either(each.name for each in schemes)}",
        )
        for key, tensor in rank.items()
        if key not in claimed and _is_stray(key, tensor, modules)
    ]
    return dict(matrices.get(key, (key, rank[key])) for key in rank if key in matrices or key not in claimed)


def _is_stray(key: str, tensor: Tensor, modules: Set[str]) -> bool:
    """It may bear on a matrix's values, so passing over it could make them wrong."""
    leaf = key.rpartition(".")[2]
    is_narrow = tensor.dtype.quantised or (leaf == "weight" and not tensor.dtype.castable)
    is_beside_a_matrix = leaf != "bias" and key.removesuffix(leaf) in modules
    return is_narrow or is_beside_a_matrix or is_quantised_part(key) or leaf == "scales"


def _readings(
    rank: Rank, key: str, schemes: Sequence[Scheme]
) -> Iterator[tuple[str, Scheme, Dequantised | str]]:
    """For each scheme whose values the key may hold: the matrix's key, and the matrix or why not."""
    for scheme in schemes:
        values, scales, *_ = scheme.slots
        name = values.matrix_of(key) if rank[key].dtype.name in values.dtypes else None
        if name is not None and (scales.key_for(name) in rank or rank[key].dtype.quantised):
            yield name, scheme, _matrix(rank, name, scheme)


def _matrix(rank: Rank, name: str, scheme: Scheme) -> Dequantised | str:
    tensors: dict[Role, OnDisk] = {}
    for slot in scheme.slots:
        if isinstance(tensor := rank.get(slot.key_for(name)), OnDisk):
            tensors[slot.role] = tensor
        elif not slot.optional:
            return f"in {scheme.name} it needs a {_leaf(slot, name)}"
    values = scheme.slots[0]
    words = tensors["values"].shape[: -1 if values.inner else None]
    if len(words) < 2 or not math.prod(words):
        return f"it is no matrix, but {list(tensors['values'].shape)}"
    if values.key_for(name) != name and name in rank:
        return f"{name} is there too"
    stored = (*words[:-2], words[-2] * values.grain[0], words[-1] * values.grain[1])
    scheme = replace(scheme, slots=tuple(slot for slot in scheme.slots if slot.role in tensors))
    groups = tensors["scales"].shape[-2:-1] if scheme.is_scattered else ()
    for slot in scheme.slots:
        tensor, expected = tensors[slot.role], _expected_shapes(slot, stored, groups)
        if tensor.dtype.name not in slot.dtypes or tensor.shape not in expected:
            found = f"{tensor.dtype} {list(tensor.shape)}"
            wanted = f"{either(slot.dtypes)} {list(expected[0])}"
            return f"in {scheme.name} its {_leaf(slot, name)} would be {wanted}, but is {found}"
    scales = replace(scheme.slots[1], dtypes=(tensors["scales"].dtype.name,))
    scheme = replace(scheme, slots=(values, scales, *scheme.slots[2:]))
    return Dequantised.of(swapped(stored) if scheme.transposed else stored, scheme, tensors)


def _leaf(slot: Slot, name: str) -> str:
    return slot.key_for(name).rpartition(".")[2]


def swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def _expected_shapes(slot: Slot, stored: Shape, groups: Shape) -> list[Shape]:
    """`groups` is their number, where the matrix's shape does not tell it.

    A stack has a scalar for each matrix, or two where each is a gate above an up projection."""
    leading, (rows, _) = stored[:-2], stored[-2:]
    if slot.role == "shape":
        return [(len(stored),)]
    if slot.role == "order":
        return [(rows,)]
    if slot.role == "groups":
        return [(*leading, rows)]
    if slot.is_scalar:
        halves = [(2 * math.prod(leading),)] if leading and rows % 2 == 0 else []
        return [(*outer, *inner) for outer in (leading, (), *halves) for inner in ((), (1,))]
    sides = [
        1 if grain == WHOLE else -(-n // grain) for n, grain in zip(stored[-2:], slot.grain, strict=True)
    ]
    if groups and slot.grain[0] == WHOLE:
        sides[0] = max(groups[0], 1)
    return [(*leading, *sides, *([slot.inner] if slot.inner else []))]


def derived_constant(key: str, slot: Slot, scheme: Scheme, shape: Shape, dtype: DType) -> Constant:
    """What such a slot holds for a matrix of this shape."""
    if slot.role == "shape":
        data = struct.pack(f"<{len(shape)}{'q' if dtype.size == 8 else 'i'}", *shape)
        return Constant(slot.key_for(key), dtype, (len(shape),), data, "its matrix's shape")
    inputs = shape[-1]
    meaning = "consecutive groups, as without desc_act"
    return Constant(slot.key_for(key), dtype, (inputs,), _consecutive(inputs, scheme.block[0]), meaning)


@lru_cache(64)
def _consecutive(inputs: int, size: int) -> bytes:
    return struct.pack(f"<{inputs}i", *(row // size if size != WHOLE else 0 for row in range(inputs)))
