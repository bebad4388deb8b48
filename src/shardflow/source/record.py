"""A source as results and manifests describe it."""

from collections.abc import Iterable

from shardflow.layouts.layout import Layout
from shardflow.models.configs import Config
from shardflow.schema.manifest import InputRecord, SourceFile, SourceRecord
from shardflow.source.fetched import Adapter, Source
from shardflow.storage.folder import File


def source_record(source: Source, layout: Layout, quantisation: Config | None = None) -> SourceRecord:
    return SourceRecord(
        url=source.url,
        format=source.format,
        layout=layout.name,
        tp=len(source.ranks),
        pp=source.pp,
        ep=source.ep,
        files=_file_records(source.files),
        quantisation=None if quantisation is None else dict(quantisation),
    )


def input_records(averaged: Iterable[Source], adapters: Iterable[Adapter]) -> tuple[InputRecord, ...]:
    return (
        *(InputRecord(role="averaged", url=s.location, files=_file_records(s.files)) for s in averaged),
        *(InputRecord(role="adapter", url=a.url, files=_file_records(files_of(a))) for a in adapters),
    )


def all_inputs(source: Source) -> tuple[InputRecord, ...]:
    files = _file_records(source.training.files if source.training else ())
    state = [InputRecord(role="training state", url=source.url, files=files)] if files else []
    return *input_records(source.averaged, source.adapters), *state


def files_of(adapter: Adapter) -> list[File]:
    return [adapter.config, *(adapter.weights.files if adapter.weights else ())]


def _file_records(files: Iterable[File]) -> tuple[SourceFile, ...]:
    return tuple(SourceFile(name=file.name, size=file.size, identity=file.identity) for file in files)
