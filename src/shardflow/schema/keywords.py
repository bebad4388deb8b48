"""The recipe's options as keyword arguments, for editors and type checkers, which cannot derive them.
None stands for the default. At run time only the recipe checks them, and it also takes numbers as text."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from shardflow.schema.values import FormatName, QuantizeName, Replicas, VerifyMode

if TYPE_CHECKING:
    import torch

Url = str | os.PathLike[str]
Pairs = Mapping[str, Any] | Sequence[str]
"""A mapping, or KEY=VALUE strings. Here and below, a single string counts as a list of one."""


class _SourceOptions(TypedDict, total=False):
    model: Url | None
    select: str | None
    drop: Sequence[str] | None
    rename: Sequence[str] | None
    split: Sequence[str] | None
    replicate: Sequence[str] | None
    source_option: Pairs | None


class CompareOptions(_SourceOptions, total=False):
    dest_option: Pairs | None
    device: str | torch.device | None
    memory: int | str | None


class InspectOptions(_SourceOptions, total=False):
    source_layout: Url | None
    source_tp: int | None
    default_remap: bool | None


class LoadOptions(InspectOptions, total=False):
    pp: int | None
    ep: int | None
    layout_option: Pairs | None
    dtype: str | torch.dtype | None
    keep_dtype: Sequence[str] | None
    replicas: Replicas | None
    dequantize: bool | None
    average_with: Url | Sequence[Url] | None
    average_weights: str | Sequence[float] | None
    adapter: Url | Sequence[Url] | None
    quantize: QuantizeName | None
    memory: int | str | None


class ConvertOptions(LoadOptions, CompareOptions, total=False):
    tp: int | None
    layout: Url | None
    format: FormatName | None
    name: str | None
    companion: Url | Sequence[Url] | None
    max_file_size: int | str | None
    require_finite: bool | None
    overwrite: bool | None
    dp_shard: int | None
    dp_replicate: int | None
    cp: int | None
    world_size: int | None
    staging: Url | None
    dry_run: bool | None
    cluster: str | None
    verify: VerifyMode | None
    training_state: bool | None
    global_batch_size: int | None
    min_lr: float | None
