"""What the workers find, gathered so that the report does not depend on who found it first."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from shardflow.runtime.arrays import Array, retyped
from shardflow.verifier.addressing import Box, element_count
from shardflow.wording import count

Where = TypeVar("Where")


@dataclass(frozen=True)
class Difference:
    elements: int
    first: tuple[int, ...]
    """Its index in the unsharded tensor."""
    largest: float | None = None

    @staticmethod
    def of(mask: Array, box: Box, largest: float | None = None) -> Difference:
        """The mask has the box's elements, in its order."""
        position, first = int(retyped(mask.reshape(-1), 1).argmax()), []
        for axis, (start, _) in enumerate(box):
            index, position = divmod(position, element_count(box[axis + 1 :]))
            first.append(start + index)
        return Difference(int(mask.sum()), tuple(first), largest)

    def __add__(self, other: Difference) -> Difference:
        gaps = [gap for gap in (self.largest, other.largest) if gap is not None]
        return Difference(
            self.elements + other.elements, min(self.first, other.first), max(gaps, default=None)
        )

    def __str__(self) -> str:
        gap = "" if self.largest is None else f", by up to {self.largest:.6g}"
        return f"{count(self.elements, 'element')}{gap}, first at {list(self.first)}"


class Tally:
    _lock = threading.Lock()

    def __init__(self) -> None:
        self.wrong_values: dict[tuple[str, str], Difference] = {}
        """In the output, by key and file. So are the next two."""
        self.nonzero_output_padding: dict[tuple[str, str], Difference] = {}
        self.wrong_constants: dict[tuple[str, str], Difference] = {}
        self.nonzero_source_padding: dict[tuple[str, int], Difference] = {}
        """By key and rank."""
        self.unequal_replicas: dict[tuple[str, tuple[int, int]], Difference] = {}
        """In the source, by key, the rank, and the rank that it should equal."""
        self.unequal_tied: dict[tuple[str, str], Difference] = {}
        """In the source, by key, and the key that it is tied to."""
        self.unequal_chunks: dict[tuple[str, tuple[str, str]], Difference] = {}
        """In the source, by key, the file of a chunk's copy, and the file that it should equal."""
        self.non_finite: Counter[str] = Counter()
        self.nonzero: Counter[str] = Counter()
        """By key, the values that were not zero before a cast that can underflow."""
        self.underflowed: Counter[str] = Counter()
        """Those of them that are zero after it."""
        self.squared_error: defaultdict[str, float] = defaultdict(float)
        """By key, of what quantising changed."""
        self.squared_norm: defaultdict[str, float] = defaultdict(float)
        self.bytes = 0
        self.counts_on_device: list[Array] = []
        """Two rows for each cast. They are fetched together, because each alone would cost a GPU a wait."""
        self._cast_keys: list[Sequence[str]] = []

    def add(
        self, kind: dict[tuple[str, Where], Difference], key: str, where: Where, difference: Difference
    ) -> None:
        with self._lock:
            kind[key, where] = kind[key, where] + difference if (key, where) in kind else difference

    def add_cast(self, keys: Sequence[str], nonzero_before: Array, nonzero_after: Array) -> None:
        """With a count for each key."""
        self._cast_keys.append(keys)
        self.counts_on_device += [nonzero_before, nonzero_after]

    def count_casts(self, counts: Sequence[int]) -> None:
        """Takes the values of `counts_on_device`, once they are on the host."""
        numbers = iter(counts)
        for keys in self._cast_keys:
            before, after = [next(numbers) for _ in keys], [next(numbers) for _ in keys]
            for key, nonzero, still_nonzero in zip(keys, before, after, strict=True):
                self.nonzero[key] += nonzero
                self.underflowed[key] += nonzero - still_nonzero
        self._cast_keys, self.counts_on_device = [], []

    def absorb(self, other: Tally) -> None:
        """What was found in other blocks."""
        for ours, theirs in zip(self._kinds(), other._kinds(), strict=True):
            for (key, where), difference in theirs.items():
                self.add(ours, key, where, difference)
        with self._lock:
            self.non_finite.update(other.non_finite)
            self.nonzero.update(other.nonzero)
            self.underflowed.update(other.underflowed)
            for key, square in other.squared_norm.items():
                self.squared_norm[key] += square
                self.squared_error[key] += other.squared_error[key]
            self.bytes += other.bytes

    def _kinds(self) -> list[dict[tuple[str, Any], Difference]]:
        """Found by their type, so that a new kind cannot be forgotten here."""
        return [value for value in vars(self).values() if type(value) is dict]
