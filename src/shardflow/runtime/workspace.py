"""One worker's reused buffers. Their user decides what lies where. These two classes work with NumPy."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy
from numpy.typing import NDArray

from shardflow.runtime.arrays import Array, Bytes
from shardflow.runtime.budget import Share
from shardflow.runtime.checks import AT_ONCE, Checks
from shardflow.storage.buffers import aligned_buffer

T = TypeVar("T")
WIDEST_ELEMENT = 16
_BYTES_TO_COMPUTE = 128
"""Of the arena for each value of a tile, whose temporaries then take less than half of it."""


def host_bytes(size: int) -> Bytes:
    return numpy.frombuffer(aligned_buffer(size), numpy.uint8)


class Workspace:
    _LARGEST_TILE = 1 << 19
    """Its temporaries stay in the processor's cache."""

    def __init__(self, share: Share) -> None:
        self.scratch = host_bytes(share.scratch)
        self._arena, self._used, self._limit = host_bytes(0), 0, share.arena
        self.tile = max(1, min(share.arena // _BYTES_TO_COMPUTE, self._LARGEST_TILE))
        """How many values to compute at a time."""

    def buffer(self, size: int) -> Bytes:
        """New memory, from which the device can copy."""
        return host_bytes(size)

    def take(self, size: int) -> Bytes:
        """The same until the step ends, from memory that is then used again."""
        start = self._used
        self._used += size + -size % WIDEST_ELEMENT
        if self._used > len(self._arena):
            self._arena = self.buffer(max(self._used, self._arena_for(self._used)))
        return self._arena[start : start + size]

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Device work inside has finished when this ends, so that the buffers can be used again.

        A step inside another leaves the outer one's buffers alone."""
        used = self._used
        try:
            yield
        finally:
            self.wait()
            self._used = used

    def upload(self, host: NDArray[Any]) -> Array:
        """On a CPU it is the same memory."""
        return host

    def twin(self, host: Bytes) -> Array:
        """Where the device prepares what `download` will bring to this buffer."""
        return host

    def download(self, twin: Array, host: Bytes) -> None:
        """It has arrived after the next `wait`."""

    def wait(self) -> None:
        """For all that the device has been given."""

    def run_checked(self, work: Callable[[Checks], T]) -> T:
        return work(AT_ONCE)

    def fetch(self, counts: list[Array]) -> Sequence[int]:
        """Rows of int64, joined on the host with no wait of their own. So read them only after the step."""
        return [int(count) for row in counts for count in row]

    def _arena_for(self, size: int) -> int:
        """Pages that are never touched cost nothing."""
        return self._limit


class Backend:
    """A device, and the library that works on it."""

    name = "cpu"

    def workspace(self, share: Share) -> Workspace:
        return Workspace(share)

    def around_workers(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def in_worker(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()
