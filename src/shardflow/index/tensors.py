"""A tensor of a checkpoint lies on a disk, or follows from a few that do.

These records only say what such a tensor is. The writer and the verifier each work out its values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shardflow.index.boxes import Shape, nbytes
from shardflow.index.chunks import Chunked
from shardflow.index.dtypes import DTYPES, DType
from shardflow.index.schemes import Role, Scheme
from shardflow.index.stored import Stored
from shardflow.storage.folder import File, each_file

OnDisk = Stored | Chunked


@dataclass(frozen=True, eq=False)
class _Computed:
    shape: Shape
    dtype: DType
    operands: tuple[OnDisk, ...]

    @property
    def file(self) -> File:
        return self.operands[0].file

    @property
    def nbytes(self) -> int:
        return nbytes(self.dtype, self.shape)


@dataclass(frozen=True, eq=False)
class Dequantised(_Computed):
    """A quantised matrix, or a stack of them, in float32. Its operands are the scheme's slots in turn."""

    scheme: Scheme

    @staticmethod
    def of(shape: Shape, scheme: Scheme, slots: Mapping[Role, OnDisk]) -> "Dequantised":
        return Dequantised(shape, DTYPES["float32"], tuple(slots[slot.role] for slot in scheme.slots), scheme)


@dataclass(frozen=True, eq=False)
class LowRank(_Computed):
    """scale * B @ A in float64, from the operands B and A.

    With a third axis it is a stack of such products. Of E, number e takes its own run of A's rows, but B's
    columns e, e + E, and so on."""

    scale: float
    transposed: bool


@dataclass(frozen=True, eq=False)
class Repeated(_Computed):
    """A matrix whose values vary along only one axis, as its one operand gives them."""

    axis: int


Computed = Dequantised | LowRank | Repeated
Tensor = OnDisk | Computed


def on_disk(tensor: Tensor) -> tuple[OnDisk, ...]:
    return (tensor,) if isinstance(tensor, OnDisk) else tensor.operands


def stored_parts(tensor: Tensor) -> list[Stored]:
    parts: list[Stored] = []
    for each in on_disk(tensor):
        parts += [each] if isinstance(each, Stored) else [chunk.stored for chunk in each.chunks]
    return parts


def locate_all(entries: Iterable[object]) -> None:
    """Several tensors at a time, where each has to wait for the network."""
    tensors = (each for entry in entries if isinstance(entry, Tensor) for each in on_disk(entry))
    if chunked := [tensor for tensor in tensors if isinstance(tensor, Chunked)]:
        each_file(chunked[0].file, stored_parts, chunked)


def is_chunked(tensor: Tensor) -> bool:
    return isinstance(on_disk(tensor)[0], Chunked)


def needs_joining(tensor: Tensor) -> bool:
    return isinstance(first := on_disk(tensor)[0], Chunked) and first.pieces > 1
