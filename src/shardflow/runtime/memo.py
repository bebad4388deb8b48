"""Grids of numbers that several workers need, such as the scales of a matrix."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

_KEPT = 256
_LOCKS = 16


class _Grid:
    """One array for all bands. Many small ones, among the tiles' temporaries, would fragment the heap."""

    def __init__(self, key: Hashable, shape: tuple[int, int], band: int) -> None:
        import numpy  # planning makes a memo, and does without it

        self.values, self.is_made = numpy.empty(shape), bytearray(-(-shape[0] // band))
        self.locks = [threading.Lock() for _ in range(_LOCKS)]


class Memo:
    """The first worker that asks for a band of rows makes it, and the others wait. Old grids are dropped."""

    def __init__(self) -> None:
        self._grid = functools.lru_cache(_KEPT)(_Grid)

    def rows(
        self,
        key: Hashable,
        shape: tuple[int, int],
        band: int,
        wanted: tuple[int, int],
        make: Callable[[int], Any],
    ) -> Any:
        """In NumPy's float64, and not to be changed. `make` gives a band by its number."""
        grid, (first, last) = self._grid(key, shape, band), wanted
        for number in range(first // band, -(-last // band)):
            with grid.locks[number % _LOCKS]:
                if not grid.is_made[number]:
                    grid.values[number * band : (number + 1) * band] = make(number)
                    grid.is_made[number] = True
        return grid.values[first:last]
