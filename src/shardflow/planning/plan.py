"""The plan: every output file, its exact size, and where each of its bytes comes from."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from shardflow.formats import DCP, FileFormat, dcp_writer, torch_writer
from shardflow.formats.blueprint import Blueprint, Contents
from shardflow.formats.dcp_reader import METADATA
from shardflow.formats.metadata import Metadata
from shardflow.index.boxes import extent
from shardflow.index.chunks import Chunked
from shardflow.index.entries import Path
from shardflow.index.key_names import lies_in_training_state
from shardflow.index.tensors import OnDisk
from shardflow.layouts.names import INDEX_SUFFIX, part_names
from shardflow.mapping.keymap import Arrangement
from shardflow.models.configs import as_json
from shardflow.parallel_dims import ParallelDims
from shardflow.planning.meshing import deal_chunks
from shardflow.planning.planner import OutputTensor, Planner
from shardflow.planning.sidecar_files import sidecar_files
from shardflow.planning.targeting import Target
from shardflow.runtime.budget import Reads, WriteBudget, for_disk, for_parts
from shardflow.schema.manifest import SUFFIX
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.source.headers import PLACEHOLDER_FIELD
from shardflow.storage.folder import File, WritableFolder
from shardflow.training.resumption import Resumption

T = TypeVar("T")


@dataclass(frozen=True)
class WeightFile:
    name: str
    rank: int
    blueprint: Blueprint
    tensors: dict[str, OutputTensor]
    """By their names in the blueprint. Ranks with the same shapes share both."""
    planner: Planner

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


@dataclass(frozen=True)
class SmallFile:
    name: str
    role: Literal["index", "sidecar", "placeholder"]
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Companion:
    name: str
    file: File


@dataclass(frozen=True)
class Plan:
    name: str
    manifest: str
    weights: list[WeightFile]
    small: list[SmallFile]
    companions: list[Companion] = field(default_factory=list)
    carried: list[Companion] = field(default_factory=list)
    """The other files of a model's folder. They give way to whatever lies at the destination."""

    @property
    def names(self) -> list[str]:
        """Of the files that the release must have."""
        return [file.name for files in (self.weights, self.small, self.companions) for file in files]

    @property
    def size(self) -> int:
        return sum(file.blueprint.size for file in self.weights)

    @property
    def ranks(self) -> int:
        """Their files are written side by side."""
        return len({file.rank for file in self.weights})

    def least_window(self, folder: WritableFolder) -> int:
        return folder.least_window(max(file.blueprint.size for file in self.weights))

    def budget(self, memory: int, reads: Reads, folder: WritableFolder, for_checking: int) -> WriteBudget:
        """For writing the weights into a folder of this kind, with so many more bytes for each."""
        worst = self.weights[0].planner.expansion + for_checking
        if part := self.least_window(folder):
            return for_parts(memory, self.ranks, worst, reads, part, folder.writer_buffer)
        return for_disk(memory, self.ranks, worst, reads)


def make_plan(source: Source, target: Target, recipe: Recipe) -> Plan:
    after, planner = target.keymap.target, Planner(target.keymap)
    name = recipe.name or _usual_name(source, after)
    resumption = target.resumption or Resumption("")
    if isinstance(target.format, FileFormat):
        weights, small = _rank_files(planner, name, after, target.format, target.metadata, recipe)
    elif target.format is DCP:
        # A key that keeps its name keeps its nesting, by which a later run tells weights from training state.
        paths = (
            resumption.paths if recipe.default_remap else {".".join(path): path for path in source.ranks[0]}
        )
        weights, small = _chunk_files(planner, after, paths, recipe.mesh)
    else:
        weights, small = [], []
    weights += _nested_files(planner, after)
    files = _sidecars(target, recipe) | dict(resumption.small_files)
    small += [SmallFile(file, "sidecar", data) for file, data in files.items()]
    return Plan(name, name + SUFFIX, weights, small)


def _sidecars(target: Target, recipe: Recipe) -> dict[str, bytes]:
    """Those in the folder of the weights stay with them."""
    after = target.keymap.target
    if not after.layout.sidecars:
        return {}
    files = sidecar_files(target.description, target.consumer_files, recipe.dtype or _stored_dtype(target))
    usual = after.layout.naming.folder
    return {
        after.folder + name.removeprefix(usual) if name.startswith(usual) else name: data
        for name, data in files.items()
    }


def _usual_name(source: Source, after: Arrangement) -> str:
    rules, options = after.layout.own_rules, after.form.options
    is_merged = after.tp == 1 and (source.numbered or options)
    return rules.merged_name(source.name, options) if rules and is_merged else source.name


def _rank_files(
    planner: Planner,
    name: str,
    after: Arrangement,
    container: FileFormat,
    metadata: Metadata,
    recipe: Recipe,
) -> tuple[list[WeightFile], list[SmallFile]]:
    naming, numbered = after.layout.naming, after.form.options.get("files") == "numbered"
    file = functools.partial(naming.file, name, container.suffix, after.form)
    envelope = naming.envelope if naming.match(file(0)) else None
    metadata = (
        replace(metadata, container=envelope.container, beside=envelope.beside) if envelope else metadata
    )
    is_one_rank = after.tp * after.pp == 1
    indexed = container.has_parts and is_one_rank and not (numbered or naming.has_parts(container.suffix))
    limit = recipe.max_file_size if indexed or naming.has_parts(container.suffix) else math.inf
    weights, elsewhere = [], set(torch_writer.held_in(dict(after.files)))
    for stage in range(after.pp):
        tensors = {name: each for name, each in planner.stage(stage).items() if each.key not in elsewhere}
        for number, part in enumerate(divide(tensors, lambda tensor: tensor.nbytes, limit)):
            by_shapes: dict[object, tuple[Blueprint, dict[str, OutputTensor]]] = {}
            for r in range(stage * after.tp, (stage + 1) * after.tp):
                shapes = planner.other_shapes(part, r % after.tp)
                if (kind := tuple(shapes.items())) not in by_shapes:
                    own = part | {key: replace(part[key], shape=shape) for key, shape in shapes.items()}
                    by_shapes[kind] = container.blueprint(_contents(own), metadata), own
                weights.append(WeightFile(file(r, number), r, *by_shapes[kind], planner))
    if indexed and len(weights) > 1:
        names = part_names(file(0), len(weights))
        weights = [replace(part, name=own) for own, part in zip(names, weights, strict=True)]
        return weights, [SmallFile(file(0) + INDEX_SUFFIX, "index", _index(weights))]
    if not (naming.placeholder and naming.match(file(0))):
        return weights, []
    fields = {**naming.placeholder_fields, PLACEHOLDER_FIELD: after.tp}
    return weights, [SmallFile(f"{name}.pt", "placeholder", torch_writer.small(fields))]


def _chunk_files(
    planner: Planner, after: Arrangement, paths: Mapping[str, Path], mesh: ParallelDims
) -> tuple[list[WeightFile], list[SmallFile]]:
    tensors = planner.stage(0)
    contents, folder, weights, items = _contents(tensors), after.folder, [], []
    for rank, chunks in deal_chunks(after, mesh).items():
        name = dcp_writer.file_name(rank)
        blueprint, placed = dcp_writer.data_file(name, chunks, contents)
        payloads = {
            item.payload: replace(tensors[item.key], shape=extent(item.box), chunk=item.box)
            for item in placed
        }
        weights.append(WeightFile(folder + name, rank, blueprint, payloads, planner))
        items += placed
    return weights, [SmallFile(folder + METADATA, "index", dcp_writer.metadata(contents, items, paths))]


def _nested_files(planner: Planner, after: Arrangement) -> list[WeightFile]:
    tensors, files = planner.stage(0) if after.files else {}, []
    for name, content in after.files.items():
        own = {key: tensors[key] for key in torch_writer.held_in(content)}
        files.append(WeightFile(name, 0, torch_writer.nested(content, _contents(own)), own, planner))
    return files


def _contents(tensors: dict[str, OutputTensor]) -> Contents:
    return {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}


def divide(tensors: Mapping[str, T], size_of: Callable[[T], int], limit: float) -> list[dict[str, T]]:
    """Parts whose tensors add up to at most `limit` bytes. A larger tensor gets a part of its own."""
    parts: list[dict[str, T]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if parts[-1] and size + size_of(tensor) > limit:
            parts.append({})
            size = 0
        parts[-1][key] = tensor
        size += size_of(tensor)
    return parts


def _index(parts: list[WeightFile]) -> bytes:
    total = sum(part.tensor_bytes for part in parts)
    weight_map = {key: part.name for part in parts for key in part.tensors}
    return as_json({"metadata": {"total_size": total}, "weight_map": weight_map})


def _stored_dtype(target: Target) -> str | None:
    """A trainer's config names the type that the model was loaded in, not the one that its master weights
    have, and transformers would silently cast them back. So there the config follows most of the bytes, as
    does one that we make ourselves."""
    description, sizes = target.description, Counter[str]()
    for key, tensor in target.keymap.ranks[0].items():
        is_state = target.resumption is not None and lies_in_training_state((key,))
        is_plain = tensor.dtype.castable and isinstance(tensor, OnDisk) and not is_state
        if is_plain and (isinstance(tensor, Chunked) or description.translated):
            sizes[tensor.dtype.name] += tensor.nbytes
    quantised = (description.config or {}).get("quantization_config")
    return max(sizes, key=sizes.__getitem__) if sizes and not quantised else None
