"""How a quantised matrix is stored: the tensors that hold it, and what one element of each covers."""

from dataclasses import dataclass
from typing import Literal

WHOLE = 0
"""As a grain: the tensor is not cut along this axis of the matrix."""

Role = Literal["values", "scales", "zeros", "groups", "factor", "divisor", "activations", "shape", "order"]
"""A weight is (value - zero) * scale. `groups` names the row of scales for each row of values. A `factor` or
a `divisor` applies to all the scales. `activations` are for the inputs, and leave the weight as it is.
`shape` and `order`, which lists groups that are consecutive anyway, follow from the matrix's shape."""
Coding = Literal["e4m3", "e2m1", "int8", "uint8", "uint4"]
"""Of one value. Where several share a byte or a word, the first has its lowest bits."""


@dataclass(frozen=True)
class Slot:
    """One of the tensors of a quantised matrix. Its leading axes are the matrix's."""

    role: Role
    name: str
    """`{key}` stands for the matrix's key, and `{stem}` for its module's name with the dot."""
    dtypes: tuple[str, ...]
    grain: tuple[int, int] = (WHOLE, WHOLE)
    """The rows and columns of the stored matrix that one element covers. The last may cover fewer."""
    packed: int | None = None
    """The axis, 0 or 1, along which an element holds several values."""
    inner: int = 0
    """The length of a further last axis, whose bytes together are one element."""
    optional: bool = False

    def key_for(self, key: str) -> str:
        stem = key.removesuffix("weight") if key.rpartition(".")[2] == "weight" else f"{key}_"
        return self.name.format(key=key, stem=stem)

    def matrix_of(self, key: str) -> str | None:
        """The other way round."""
        start, _, ending = self.name.partition("}")
        found = key.removesuffix(ending)
        if start == "{stem":
            found = found[:-1] if found.endswith("_") else f"{found}weight"
        return found if self.key_for(found) == key else None

    @property
    def is_derived(self) -> bool:
        return self.role in ("shape", "order")

    @property
    def bears_on_values(self) -> bool:
        return self.role not in ("shape", "order", "activations")

    @property
    def is_scalar(self) -> bool:
        """It has one value for each matrix."""
        return self.grain == (WHOLE, WHOLE)


@dataclass(frozen=True)
class Scheme:
    name: str
    coding: Coding
    slots: tuple[Slot, ...]
    """The values first, and then the scales."""
    zero: int = 0
    """It is added to the stored zero point, or stands for it where there is none."""
    transposed: bool = False
    """Its tensors hold the transpose of the plain matrix."""
    places: tuple[int, ...] = ()
    """For each value of a word in turn, its place there, if they are not in order."""

    @property
    def block(self) -> tuple[int, int]:
        """What one scale covers."""
        return self.slots[1].grain

    @property
    def is_scattered(self) -> bool:
        """Any row may belong to any group, so the scales and zero points are never cut by rows."""
        return any(slot.role == "groups" for slot in self.slots)

    @property
    def is_block_fp8(self) -> bool:
        """DeepSeek's form of it, with square blocks and nothing beside the scales."""
        names = [slot.name for slot in self.slots]
        return names == ["{key}", "{key}_scale_inv"] and self.block[0] == self.block[1]
