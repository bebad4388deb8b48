"""A source as results and manifests describe it."""

from shardflow.layouts.layout import Layout
from shardflow.schema.manifest import SourceFile, SourceRecord
from shardflow.source.fetch import Source


def source_record(source: Source, layout: Layout) -> SourceRecord:
    files = tuple(SourceFile(name=file.name, size=file.size, identity=file.identity) for file in source.files)
    return SourceRecord(
        url=source.url,
        format=source.format,
        layout=layout.name,
        tp=len(source.ranks),
        pp=source.pp,
        ep=source.ep,
        files=files,
    )
