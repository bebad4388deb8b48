"""The pipeline's five stages as tasks."""

from shardflow.mapping.binding import MappedSource
from shardflow.pipeline import stages
from shardflow.pipeline.job import Job, Staged, Verified
from shardflow.schema.results import Conversion
from shardflow.source.fetched import Source
from shardflow.tasks.form_words import keep_as_written
from shardflow.tasks.running import Handle, as_task


@as_task
def fetch(job: Job) -> Handle[Source]:
    """Find the checkpoint's files, pin their versions and read their headers."""
    source = stages.fetch(job)
    keep_as_written([source.url, *(file.name for file in source.files), *source.ranks[0]])
    return Handle(source)


@as_task
def remap(job: Job, source: Handle[Source]) -> Handle[tuple[Source, MappedSource]]:
    """Bring the keys up to date, and account for each."""
    return Handle((source.record, stages.remap(job, source.record)))


@as_task
def shard(job: Job, keys: Handle[tuple[Source, MappedSource]]) -> Handle[Staged]:
    """Plan the output, and stream it into the staging area. Each window is compared on its way."""
    return Handle(stages.shard(job, *keys.record))


@as_task
def verify(job: Job, staged: Handle[Staged]) -> Handle[Verified]:
    """Account for every byte: it was compared with the source, and the store holds it."""
    return Handle(stages.verify(job, staged.record))


@as_task
def publish(job: Job, verified: Handle[Verified]) -> Handle[Conversion]:
    """Give the files their final names, the manifest last."""
    return Handle(stages.publish(job, verified.record))
