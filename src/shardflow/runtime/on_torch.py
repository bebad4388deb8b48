"""Workers on torch: on a GPU, each with a stream and pinned buffers, or on a CPU to compute values."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray

from shardflow.errors import RequestError
from shardflow.runtime.arrays import Array, Bytes
from shardflow.runtime.budget import Share
from shardflow.runtime.checks import AT_ONCE, Checks, DeferredChecks
from shardflow.runtime.devices import current, hand_back, is_out_of_memory
from shardflow.runtime.workspace import Backend, Workspace

T = TypeVar("T")
_KEPT_BY_MALLOC = 30 << 20


class TorchWorkspace(Workspace):
    """On a CPU."""

    def upload(self, host: NDArray[Any]) -> Array:
        return torch.from_numpy(host)

    def twin(self, host: Bytes) -> Array:
        return torch.from_numpy(host)


class CudaWorkspace(Workspace):
    _LARGEST_TILE = 1 << 24

    def __init__(self, share: Share, device: torch.device) -> None:
        super().__init__(share)
        self._device, self._stream = device, torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._all_held = self.buffer(1)

    def buffer(self, size: int) -> Bytes:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream), super().step():
            yield

    def upload(self, host: NDArray[Any]) -> Array:
        return torch.from_numpy(host).to(self._device, non_blocking=True, copy=True)

    def twin(self, host: Bytes) -> Array:
        return torch.empty(len(host), dtype=torch.uint8, device=self._device)

    def download(self, twin: Array, host: Bytes) -> None:
        torch.from_numpy(host).copy_(twin, non_blocking=True)

    def wait(self) -> None:
        self._stream.synchronize()

    def run_checked(self, work: Callable[[Checks], T]) -> T:
        """The work first runs with deferred checks, which take one wait in all. If one of them fails, it
        runs again with true answers."""
        deferred = DeferredChecks()
        result = work(deferred)
        if not deferred.conditions:
            return result
        all_held = torch.stack(list(map(torch.as_tensor, deferred.conditions))).all()
        self.download(all_held.to(torch.uint8).view(1), self._all_held)
        self.wait()
        return result if self._all_held[0] else work(AT_ONCE)

    def fetch(self, counts: list[Array]) -> Sequence[int]:
        if not counts:
            return []
        joined = torch.cat(list(map(torch.as_tensor, counts))).view(torch.uint8)
        self.download(joined, host := self.buffer(len(joined)))
        return host.data.cast("q")

    def _arena_for(self, size: int) -> int:
        """Pinning takes all of it at once, so it grows on demand. torch rounds up to a power of two."""
        return min(1 << (size - 1).bit_length(), super()._arena_for(size))


class TorchBackend(Backend):
    def __init__(self, device: torch.device) -> None:
        self.device, self.name = device, str(device)

    def workspace(self, share: Share) -> Workspace:
        return CudaWorkspace(share, self.device) if self.device.type == "cuda" else TorchWorkspace(share)

    @contextlib.contextmanager
    def around_workers(self) -> Iterator[None]:
        # glibc gives freed memory back to the kernel, unless the process has once freed a larger block.
        # Without this one, which is never touched, every temporary of every tile would be paged in anew.
        torch.empty(_KEPT_BY_MALLOC, dtype=torch.uint8, device="cpu")
        callers_threads = torch.get_num_threads()
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            advice = "Give a smaller --memory, or another --device."
            raise RequestError(f"{self.device} has no room for the buffers", advice=advice) from error
        finally:
            torch.set_num_threads(callers_threads)
        hand_back(self.device)

    def in_worker(self) -> contextlib.AbstractContextManager[object]:
        torch.set_num_threads(1)  # the workers are the parallelism
        return current(self.device)
