"""A state dict in memory as a source. Its tensors' bytes are read like one file, and never copied whole."""

import bisect
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

import torch

from shardflow.errors import RequestError
from shardflow.formats import SAFETENSORS
from shardflow.formats.limits import MAX_DEPTH
from shardflow.formats.torch_objects import value_of
from shardflow.index.dtypes import DTYPES
from shardflow.index.entries import Index, ListIndex, Path, Unreadable, Value, unfolded
from shardflow.index.stored import Stored
from shardflow.schema.recipe import Recipe
from shardflow.source.fetch import with_description, with_training
from shardflow.source.fetched import Source
from shardflow.source.sidecars import describe_alone
from shardflow.storage.checksum import Crc, add_ranges, checksum_text
from shardflow.storage.errors import ChangedError
from shardflow.storage.folder import File, Range

NAME = "the state dict"
_ALIGNMENT = 16
_SAMPLES = 32
_GATHERING = (
    "Give whole tensors: call full_tensor() on each, or get_model_state_dict with "
    "StateDictOptions(full_state_dict=True)"
)


@dataclass(frozen=True)
class _Span:
    """The bytes of a storage from a tensor's first element to its last."""

    offset: int
    """In the file."""
    data: torch.Tensor

    @property
    def stop(self) -> int:
        return self.offset + len(self.data)

    def copy_into(self, buffer: memoryview, start: int) -> None:
        part = self.data[start : start + len(buffer)]
        torch.frombuffer(buffer, dtype=torch.uint8).copy_(part)


class _TensorFile(File):
    """Tensors one after the other, with zeros between them. One that has two names is there once."""

    cheap_gap = 64 << 10

    def __init__(self) -> None:
        self.name = self.url = self.address = NAME
        self.remote, self.size, self.identity = False, 0, ""
        self.spans: list[_Span] = []
        self.first_sample: list[list[int]] = []
        self._known: dict[object, _Span] = {}
        self._versions: list[tuple[torch.Tensor, int]] = []

    def add(self, tensor: torch.Tensor) -> int:
        """Returns where its first element lies."""
        if not tensor.numel():
            return 0
        last = sum(
            (length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        size, start = (last + 1) * tensor.itemsize, int(tensor.storage_offset()) * tensor.itemsize
        if (place := (tensor.device, tensor.data_ptr(), size)) not in self._known:
            data = torch.empty(0, dtype=torch.uint8, device=tensor.device)
            data.set_(tensor.untyped_storage(), start, (size,), (1,))
            self._known[place] = span = _Span(self.size + -self.size % _ALIGNMENT, data)
            self.spans.append(span)
            self.size = span.stop
        if not tensor.is_inference():
            self._versions.append((tensor, tensor._version))
        return self._known[place].offset

    def start_reading(self, ranges: Sequence[Range]) -> list[Future[None]]:
        for offset, buffer in ranges:
            done, first = offset, bisect.bisect_right(self.spans, offset, key=lambda span: span.stop)
            for span in (self.spans[number] for number in range(first, len(self.spans))):
                start, stop = max(span.offset, offset), min(span.stop, offset + len(buffer))
                if start >= stop:
                    break
                buffer[done - offset : start - offset] = bytes(start - done)
                span.copy_into(buffer[start - offset : stop - offset], start - span.offset)
                done = stop
            buffer[done - offset :] = bytes(offset + len(buffer) - done)
        return []

    def sample(self) -> list[list[int]]:
        """A few bytes from all over. A fused optimizer's step leaves a tensor's version as it was."""
        spans = self.spans[:: max(len(self.spans) // _SAMPLES, 1)]
        return [span.data[:: len(span.data) // _SAMPLES | 1].tolist() for span in spans]

    def check_unchanged(self) -> None:
        if self.sample() != self.first_sample or any(each._version != was for each, was in self._versions):
            raise ChangedError(f"{NAME} changed while it was being read. Do not train at the same time")


def read_state_dict(state: Mapping[str, object], recipe: Recipe) -> Source:
    file = _TensorFile()
    index: Index = {path: _entry(value, file) for path, value in _leaves(state, ())}
    for device in {span.data.device for span in file.spans if span.data.is_cuda}:
        torch.cuda.synchronize(device)  # the workers read on streams of their own
    file.first_sample = file.sample()
    source = Source(NAME, "model", SAFETENSORS.name, [file], [index], False, True, None)
    if recipe.dest is not None:
        source = replace(source, checksums={file: _identify(file, index)})
    source = with_description(source, describe_alone(recipe), recipe)
    return with_training(source, None) if recipe.training_state else source


def _leaves(state: Mapping[str, object], path: Path) -> Iterator[tuple[Path, object]]:
    if len(path) > MAX_DEPTH:
        raise RequestError(f"{NAME} nests deeper than {MAX_DEPTH}")
    for key, value in state.items():
        step = key if isinstance(key, str) else str(key)
        if isinstance(value, list | tuple) and any(
            isinstance(each, torch.Tensor | Mapping) for each in value
        ):
            value = {ListIndex(position): each for position, each in enumerate(value)}
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, step))
        else:
            yield (*path, step), value


def _entry(value: object, file: _TensorFile) -> Stored | Value | Unreadable:
    if not isinstance(value, torch.Tensor):
        return value_of(value)
    if isinstance(tensor := _plain(value), str):
        return Unreadable(tensor)
    if (dtype := DTYPES.get(str(tensor.dtype).removeprefix("torch."))) is None:
        return Unreadable(f"a tensor of the unknown type {tensor.dtype}")
    return Stored(file, file.add(tensor), dtype, tuple(tensor.shape), tuple(tensor.stride()))


def _plain(tensor: torch.Tensor) -> torch.Tensor | str:
    """Or why its bytes cannot be read."""
    kind = type(tensor).__name__
    if kind == "DTensor":
        mesh, placements = tensor.device_mesh, tensor.placements  # type: ignore[attr-defined]
        if not all(
            each.is_replicate() or size == 1 for each, size in zip(placements, mesh.shape, strict=True)
        ):
            return f"a DTensor that spans several processes. {_GATHERING}"
        return _plain(tensor._local_tensor)  # type: ignore[attr-defined]
    if kind == "ShardedTensor":
        return f"a ShardedTensor. {_GATHERING}"
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"a {kind}, not a plain tensor"
    if tensor.device.type not in ("cpu", "cuda"):
        return (
            "a meta tensor, which has no data"
            if tensor.is_meta
            else f"on {tensor.device}; move it to the CPU"
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a sparse, nested or qint tensor"
    if tensor.is_conj() or tensor.is_neg():
        return "a lazily conjugated or negated view; call resolve_conj() and resolve_neg()"
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        return f"its memory has been freed, as FSDP does between steps. {_GATHERING}"
    return tensor


def _identify(file: _TensorFile, index: Index) -> str:
    """Tensors have no time of change, so a release knows them by content. Returns the file's checksum."""
    places = [
        (path, e.dtype.name, e.shape, e.strides, e.offset)
        for path, e in index.items()
        if isinstance(e, Stored)
    ]
    values = [(path, entry.content) for path, entry in unfolded(index) if isinstance(entry, Value)]
    digest, whole, buffer = (
        hashlib.sha256(repr([places, values]).encode()),
        Crc(file.size),
        memoryview(bytearray(1 << 20)),
    )
    for start, stop in itertools.pairwise([*(span.offset for span in file.spans), file.size]):
        add_ranges(own := Crc(stop - start), file, [(start, stop)], buffer, start)
        whole.add(start, stop - start, own.value)
        digest.update(own.value.to_bytes(4))
    file.identity = f"content:{digest.hexdigest()}"
    return checksum_text(whole.value)
