"""The plan: every output file, its exact size, and where each of its bytes comes from."""

from __future__ import annotations

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from shardflow.budget import Reads, WriteBudget, for_disk, for_parts
from shardflow.chunks import Chunked
from shardflow.configs import with_dtype
from shardflow.formats import FileFormat, dcp_writer, torch_writer
from shardflow.formats.blueprint import Blueprint, Contents
from shardflow.formats.dcp_reader import METADATA
from shardflow.index import Path
from shardflow.keymap import KeyMap
from shardflow.layouts.names import INDEX_SUFFIX, Naming, part_names
from shardflow.lazy import Node, crop, expansion
from shardflow.manifest import SUFFIX
from shardflow.meshing import deal_chunks
from shardflow.parallel_dims import ParallelDims
from shardflow.planner import canonical_tensors, rank_tensors
from shardflow.recipe import Recipe
from shardflow.sidecars import CONFIG
from shardflow.source import PLACEHOLDER_FIELD, Source
from shardflow.storage.folder import File, WritableFolder
from shardflow.targeting import Target


@dataclass(frozen=True)
class WeightFile:
    name: str
    rank: int
    blueprint: Blueprint
    tensors: dict[str, Node]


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

    @property
    def names(self) -> list[str]:
        return [
            *(f.name for f in self.weights),
            *(f.name for f in self.small),
            *(f.name for f in self.companions),
        ]

    @property
    def size(self) -> int:
        return sum(file.blueprint.size for file in self.weights)

    @property
    def ranks(self) -> int:
        """Their files are written side by side."""
        return len({file.rank for file in self.weights})

    def least_window(self, folder: WritableFolder) -> int:
        return folder.least_window(max(file.blueprint.size for file in self.weights))

    def budget(self, memory: int, reads: Reads, folder: WritableFolder) -> WriteBudget:
        """For writing the weights into a folder of this kind."""
        worst = expansion(node for file in self.weights for node in file.tensors.values())
        if part := self.least_window(folder):
            return for_parts(memory, self.ranks, worst, reads, part, folder.writer_buffer)
        return for_disk(memory, self.ranks, worst, reads)


def make_plan(source: Source, target: Target, recipe: Recipe) -> Plan:
    keymap, name = target.keymap, recipe.name or source.name
    canonical = canonical_tensors(keymap)
    ranks = [rank_tensors(keymap, canonical, rank) for rank in range(keymap.target.tp)]
    if isinstance(target.format, FileFormat):
        weights, small = _rank_files(ranks, name, keymap.target.layout.naming, target.format, recipe)
    else:
        splits = {row.key: row.split for row in keymap.target.rows}
        # A key that keeps its name keeps its nesting, by which a later run tells weights from training state.
        paths = {} if recipe.default_remap else {".".join(path): path for path in source.ranks[0]}
        weights, small = _chunk_files(ranks[0], splits, paths, recipe.mesh)
    if keymap.target.layout.has_sidecars:
        sidecars = _sidecars(source, recipe.dtype or _stored_dtype(source, keymap))
        small += [SmallFile(file, "sidecar", data) for file, data in sidecars.items()]
    return Plan(name, name + SUFFIX, weights, small)


def _rank_files(
    ranks: list[dict[str, Node]], name: str, naming: Naming, container: FileFormat, recipe: Recipe
) -> tuple[list[WeightFile], list[SmallFile]]:
    numbered = recipe.layout_option.get("files") == "numbered"
    names = naming.files(name, container.suffix, recipe.tp, numbered)
    divisible = container.has_parts and recipe.tp == 1 and not numbered
    if divisible and len(parts := _divide(ranks[0], recipe.max_file_size)) > 1:
        weights = [
            WeightFile(file, 0, container.blueprint(_contents(part)), part)
            for file, part in zip(part_names(names[0], len(parts)), parts, strict=True)
        ]
        return weights, [SmallFile(names[0] + INDEX_SUFFIX, "index", _index(weights))]
    blueprint = container.blueprint(_contents(ranks[0]))
    weights = [WeightFile(file, rank, blueprint, ranks[rank]) for rank, file in enumerate(names)]
    if not (naming.placeholder and naming.pattern.fullmatch(names[0])):
        return weights, []
    segments = torch_writer.numbers_only({PLACEHOLDER_FIELD: recipe.tp}).segments
    return weights, [
        SmallFile(f"{name}.pt", "placeholder", b"".join(s for s in segments if isinstance(s, bytes)))
    ]


def _chunk_files(
    tensors: dict[str, Node], splits: dict[str, int | None], paths: dict[str, Path], mesh: ParallelDims
) -> tuple[list[WeightFile], list[SmallFile]]:
    contents, weights, items = _contents(tensors), [], []
    for rank, boxes in deal_chunks(contents, splits, mesh).items():
        name = dcp_writer.file_name(rank)
        blueprint, placed = dcp_writer.data_file(name, boxes, contents)
        weights.append(
            WeightFile(name, rank, blueprint, {key: crop(tensors[key], box) for key, box in boxes.items()})
        )
        items += placed
    return weights, [SmallFile(METADATA, "index", dcp_writer.metadata(contents, items, paths))]


def _contents(tensors: dict[str, Node]) -> Contents:
    return {key: (node.dtype, node.shape) for key, node in tensors.items()}


def _nbytes(node: Node) -> int:
    return math.prod(node.shape) * node.dtype.size


def _divide(tensors: dict[str, Node], limit: int) -> list[dict[str, Node]]:
    """Parts whose tensors add up to at most `limit` bytes. A larger tensor gets a part of its own."""
    parts: list[dict[str, Node]] = [{}]
    size = 0
    for key, node in tensors.items():
        if parts[-1] and size + _nbytes(node) > limit:
            parts.append({})
            size = 0
        parts[-1][key] = node
        size += _nbytes(node)
    return parts


def _json(document: object) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _index(parts: list[WeightFile]) -> bytes:
    total = sum(_nbytes(node) for part in parts for node in part.tensors.values())
    weight_map = {key: part.name for part in parts for key in part.tensors}
    return _json({"metadata": {"total_size": total}, "weight_map": weight_map})


def _stored_dtype(source: Source, keymap: KeyMap) -> str | None:
    """A trainer's config names the type that the model was loaded in, not the one that its master weights
    have, and transformers would silently cast them back. So there the config follows most of the bytes."""
    sizes: Counter[str] = Counter()
    for tensor in keymap.ranks[0].values():
        if isinstance(tensor, Chunked) and tensor.dtype.castable:
            sizes[tensor.dtype.name] += tensor.nbytes
    quantised = (source.description.config or {}).get("quantization_config")
    return max(sizes, key=sizes.__getitem__) if sizes and not quantised else None


def _sidecars(source: Source, dtype: str | None) -> dict[str, bytes]:
    """Copied as they are, unless the config must follow a cast or transformers could not read it."""
    config = source.description.config
    files = {name: sidecar.data for name, sidecar in source.description.sidecars.items()}
    if config is not None:
        updated = with_dtype(config, dtype) if dtype else dict(config)
        updated.pop("transformers_weights", None)  # it would name the source's file
        if updated != config or json.detect_encoding(files[CONFIG]) != "utf-8":
            files[CONFIG] = _json(updated)
    return files
