"""The five stages. The command line and the Prefect flow both run exactly these, inside one Job.

NumPy and torch are imported only where weights move, so that planning, dry runs and refusals are quick.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping

from shardflow.errors import NonFiniteError, RequestError
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.mapper import map_source
from shardflow.pipeline import reporting
from shardflow.pipeline.carried_files import copy_carried, with_carried_files
from shardflow.pipeline.companions import check_archives, copy_companions
from shardflow.pipeline.destination import Destination
from shardflow.pipeline.earlier_releases import is_published, map_as_published
from shardflow.pipeline.job import DestinationChanges, Job, Planned, Staged, Verified, Written
from shardflow.pipeline.preflight import plan_release
from shardflow.progress import LeaseWait, Progress
from shardflow.schema.recipe import Recipe
from shardflow.schema.results import Conversion
from shardflow.source.fetch import locate_source, read_source
from shardflow.source.fetched import Source
from shardflow.source.inputs import with_inputs
from shardflow.storage.checksum import checksum_text, crc32
from shardflow.storage.copying import crc_of
from shardflow.storage.folder import WritableFolder
from shardflow.storage.publication import Publication, publishing
from shardflow.wording import count


def run_all(recipe: Recipe, progress: Progress, state: Mapping[str, object] | None = None) -> Conversion:
    if recipe.cluster:
        advice = "Call shardflow.flows.convert.convert, which takes the same options."
        raise RequestError("a cluster runs Prefect tasks, so it needs the flow", advice=advice)
    with Job(recipe, progress, state=state) as job:
        source = fetch(job)
        return publish(job, verify(job, shard(job, source, remap(job, source))))


def fetch(job: Job) -> Source:
    with job.stage("fetch"):
        if job.state is None:
            folder, name = locate_source(job.recipe)
            job.callback(folder.close)
            source = read_source(folder, name, job.recipe, functools.partial(is_published, job.recipe))
        else:
            from shardflow.source.state_dicts import read_state_dict  # it imports torch

            source = read_state_dict(job.state, job.recipe)
        return with_inputs(source, job.recipe, job.callback)


def remap(job: Job, source: Source) -> MappedSource:
    with job.stage("remap"):
        return map_as_published(job, source) or map_source(source, job.recipe)


def shard(job: Job, source: Source, mapped: MappedSource) -> Staged:
    recipe = job.recipe
    with job.stage("shard"):
        planned = with_carried_files(plan_release(job, source, mapped))
        destination = Destination(job, planned)
        changes = destination.first_look()
        if changes is not None and (recipe.dry_run or changes.published):
            return Staged(planned, changes, reporting.file_records(planned.plan, changes, {}))
        # A failed attempt gives up its lease, so that a retry can take it.
        with contextlib.ExitStack() as attempt:
            waiting, report = _waiting(job, planned.dest.url), job.progress.advance
            copied = (*planned.plan.companions, *planned.plan.carried)
            protected = source.addresses | {each.file.address for each in copied}
            lease = publishing(planned.dest, waiting, protected, planned.elsewhere, recipe.memory, report)
            publication = job.publication = attempt.enter_context(lease)
            changes = destination.survey(planned.dest.files())
            if changes.published:
                recovered = planned.plan.manifest in publication.placed
                return Staged(planned, changes, changes.published.files, recovered=recovered)
            with publication.explaining(), source.pinned():
                staged = _write(job, planned, changes, publication)
            job.push(attempt.pop_all())
        return staged


def verify(job: Job, staged: Staged) -> Verified:
    planned, written, published = staged.planned, staged.written, staged.changes.published
    with job.stage("verify"):
        findings, stored = (published.verification, published.store_check) if published else (None, None)
        if written is not None:
            from shardflow.pipeline.checking import confirm_stored

            alive = functools.partial(job.progress.advance, "verify", planned.plan.size, planned.plan.size)
            with (
                written.publication.explaining(),
                contextlib.closing(written.folder),
                planned.source.pinned(),
            ):
                findings = written.check.close(job.recipe, written.backend, alive)
                stored = confirm_stored(job, staged, written)
        if findings and findings.non_finite and job.recipe.require_finite:
            problems = [
                (key, count(number, "non-finite value")) for key, number in findings.non_finite.items()
            ]
            raise NonFiniteError(
                f"{planned.source.url} holds NaN or infinity, and --require-finite is set", problems
            )
        return Verified(staged, findings, stored)


def publish(job: Job, verified: Verified) -> Conversion:
    staged = verified.staged
    with job.stage("publish"):
        if staged.written is not None and verified.findings is not None:
            name = staged.planned.plan.manifest
            data = reporting.manifest(staged, verified.findings, verified.store_check).to_bytes()
            place = {file.name: (file.size, file.checksum or "") for file in staged.files if not file.kept}
            place[name] = len(data), checksum_text(crc32(data))
            with staged.written.publication.explaining():
                if not staged.written.publication.resume():
                    staged.written.folder.put(name, data)
                    staged.written.publication.commit(place, staged.changes.retire)
        job.close()  # the lease goes now, not when a flow has finished its own book-keeping
    return reporting.conversion(job, verified)


def _write(job: Job, planned: Planned, changes: DestinationChanges, publication: Publication) -> Staged:
    from shardflow.pipeline.checking import announce, versions_of
    from shardflow.runtime.backends import choose_backend
    from shardflow.writer.executor import Engine, write_files

    plan, recipe = planned.plan, job.recipe
    backend = choose_backend(job.own_share.device, planned.target.keymap.computes)
    check_archives(plan.companions)
    check = announce(planned)
    names = [*plan.names, *(each.name for each in changes.carry), plan.manifest]
    staging = publication.stage(names, read_back=recipe.verify == "readback")
    workers = job.cluster(job, planned, staging) if job.cluster else None
    check.check_source(recipe.memory, backend)
    check.refuse_faulty_source()
    changes, crcs = copy_carried(changes, staging, recipe.memory)
    crcs |= _write_small_files(job, planned, changes, staging)

    def report(done: int) -> None:
        job.progress.advance("shard", done, plan.size)

    if workers:
        confirmed = workers.write(plan.weights, check.evidence, report)
    else:
        confirmed = write_files(plan.weights, staging, Engine(planned.budget, backend, check.begin), report)
    unguarded = (
        f"{planned.dest.url} has no conditional writes, so two runs that start together may both write"
    )
    warnings = () if publication.lease.exclusive else (unguarded,)
    versions = versions_of(staging, planned)
    written = Written(publication, staging, check, confirmed, versions, backend, warnings, workers)
    return Staged(planned, changes, reporting.file_records(plan, changes, crcs | check.crcs()), written)


def _write_small_files(
    job: Job, planned: Planned, changes: DestinationChanges, staging: WritableFolder
) -> dict[str, int]:
    """And the companions. Returns the CRC-32 of each of those, and of the carried files that lie there."""
    for file in changes.write:
        staging.put(file.name, file.data)
    memory = job.recipe.memory
    crcs = copy_companions(changes.copy, staging, memory, functools.partial(job.progress.advance, "copy"))
    there = (each for each in (*planned.plan.companions, *changes.carried_already) if each.name not in crcs)
    return crcs | {each.name: crc_of(each.file, memory).value for each in there}


def _waiting(job: Job, url: str) -> Callable[[str], None]:
    told: set[str] = set()

    def waiting(holder: str) -> None:
        if holder not in told:
            told.add(holder)
            job.progress.note(LeaseWait(holder, url))
        job.progress.advance("wait", 0, 0)

    return waiting
