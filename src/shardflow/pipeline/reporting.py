"""A run's records, put as a manifest and as a result."""

from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Literal

from shardflow.formats import DCP
from shardflow.layouts.layout import Release
from shardflow.pipeline.job import DestinationChanges, Job, Planned, Staged, Verified
from shardflow.planning.plan import Plan
from shardflow.runtime.budget import one_pass_memory
from shardflow.schema.manifest import (
    FORMAT_VERSION,
    FileRecord,
    Findings,
    Manifest,
    Mesh,
    StoreCheck,
)
from shardflow.schema.results import Conversion, Streaming
from shardflow.schema.values import Replicas
from shardflow.source.record import all_inputs, source_record
from shardflow.storage.checksum import checksum_text, crc32
from shardflow.wording import count, some

_DCP_USAGE = "Load at any mesh with torch.distributed.checkpoint.load(state_dict, checkpoint_id={!r})."


def file_records(plan: Plan, changes: DestinationChanges, crcs: dict[str, int]) -> tuple[FileRecord, ...]:
    if changes.published:
        return changes.published.files
    checksums, records = {name: checksum_text(crc) for name, crc in crcs.items()}, []
    for file in plan.weights:
        name, size, checksum = file.name, file.blueprint.size, checksums.get(file.name)
        records.append(FileRecord(name=name, size=size, role="weights", rank=file.rank, checksum=checksum))
    for small in (*changes.write, *changes.keep):
        size, checksum, kept = len(small.data), checksum_text(crc32(small.data)), small in changes.keep
        records.append(FileRecord(name=small.name, size=size, role=small.role, checksum=checksum, kept=kept))
    copied = {each.name for each in changes.copies}
    for each in (*changes.carry, *changes.carried_already, *plan.companions):
        size, checksum, kept = each.file.size, checksums.get(each.name), each.name not in copied
        role: Literal["companion", "sidecar"] = "companion" if each in plan.companions else "sidecar"
        records.append(FileRecord(name=each.name, size=size, role=role, checksum=checksum, kept=kept))
    return tuple(records)


def manifest(staged: Staged, findings: Findings, store_check: StoreCheck | None) -> Manifest:
    planned = staged.planned
    before, after = planned.target.keymap.source, planned.target.keymap.target
    return Manifest(
        format_version=FORMAT_VERSION,
        shardflow_version=version("shardflow"),
        name=planned.plan.name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        fingerprint=planned.fingerprint,
        source=source_record(planned.source, before.layout, planned.target.quantisation),
        inputs=all_inputs(planned.source),
        recipe=planned.recipe,
        layout=after.layout.name,
        layout_was_named=planned.source.stated_target is not None,
        variant=dict(after.form.options),
        declaration=after.layout.declaration,
        format=planned.target.format.name,
        mesh=_mesh(planned),
        model=planned.model,
        family=planned.target.family,
        stated_model=planned.source.description.stated_digest,
        splits=planned.target.splits,
        files=staged.files,
        key_map=planned.target.keys,
        verification=findings,
        config_check=planned.target.config_check,
        own_keys=planned.target.own_keys,
        spared=planned.target.spared,
        store_check=store_check,
        source_modified=max(filter(None, (file.modified for file in planned.source.files)), default=None),
    )


def conversion(job: Job, verified: Verified) -> Conversion:
    staged, findings = verified.staged, verified.findings
    planned, keymap = staged.planned, staged.planned.target.keymap
    plan, dest, container = planned.plan, planned.dest, planned.target.format.name
    warnings = [*planned.target.warnings, *staged.changes.warnings]
    warnings += staged.written.warnings if staged.written else ()
    warnings += _value_warnings(findings, keymap.replicas) if findings else ()
    published = staged.changes.published
    keys = published.key_map if published else planned.target.keys
    return Conversion(
        status=staged.status,
        source=source_record(planned.source, keymap.source.layout, planned.target.quantisation),
        inputs=all_inputs(planned.source),
        dest=dest.url,
        name=plan.name,
        manifest=dest.url_of(plan.manifest),
        layout=keymap.target.layout.name,
        format=container,
        tp=planned.recipe["tp"],
        mesh=_mesh(planned),
        model=planned.model,
        files=staged.files,
        key_map=keys,
        remapped=planned.target.default_steps,
        streaming=_streaming(planned),
        verification=findings,
        usage=_usage(planned),
        warnings=tuple(warnings),
        device=staged.written.device if staged.written else None,
        seconds=dict(job.seconds),
        config_check=planned.target.config_check,
        spared=published.spared if published else planned.target.spared,
        left_behind=dict(planned.left_behind),
        store_check=verified.store_check,
    )


def _value_warnings(findings: Findings, replicas: Replicas) -> Iterator[str]:
    if findings.non_finite:
        number = count(sum(findings.non_finite.values()), "non-finite value")
        cause = "which follow from the inputs" if findings.formulas else "as in the source"
        yield f"{number} (NaN or infinity), {cause}: {some(findings.non_finite)}"
    if findings.differing_replicas:
        taken = "rank 0's" if replicas == "first" else "their mean"
        yield f"copies differed between the source's ranks; took {taken}: {some(findings.differing_replicas)}"
    if shares := findings.underflow:
        worst = sorted(shares, key=shares.__getitem__, reverse=True)
        yield (
            f"the cast to {findings.cast} turned up to {shares[worst[0]]:.0%} of the values to zero in "
            f"{some(worst)}. --keep-dtype spares them"
        )


def _usage(planned: Planned) -> str:
    dest, target = planned.dest, planned.target
    if target.resumption is None:
        return _loading(planned)
    resuming = target.resumption.usage.format("DIR" if dest.remote and target.format is not DCP else dest.url)
    return f"{_loading(planned)}\n{resuming}" if target.resumption.follows_usage else resuming


def _loading(planned: Planned) -> str:
    dest, target, after = planned.dest, planned.target, planned.target.keymap.target
    name, files = planned.plan.name, [file.name for file in planned.plan.weights]
    folder, form, config = "DIR" if dest.remote else dest.url, after.form, target.description.config
    flags = after.layout.resolve(planned.model, form).flags if planned.model else []
    release = Release(
        dest.url, folder, name, files, target.format.name, form, planned.model, config, target.family, flags
    )
    if target.format is DCP:
        return after.layout.usage(release) if after.layout.format == DCP.name else _DCP_USAGE.format(dest.url)
    if not dest.remote:
        return after.layout.usage(release)
    sizes = "".join(f"{axis}={size}, " for axis, size in (("pp", form.pp), ("ep", form.ep)) if size > 1)
    direct = f"shardflow.load({dest.url!r}, tp={form.tp}, {sizes}rank=RANK)"
    usage = after.layout.usage(release)
    return f"Read a rank in place with {direct}, or copy the release to a folder DIR.\n{usage}"


def _mesh(planned: Planned) -> Mesh:
    return Mesh.model_validate(planned.recipe)


def _streaming(planned: Planned) -> Streaming:
    plan, budget, folder = planned.plan, planned.budget, planned.elsewhere or planned.dest
    passes, part = -(-plan.ranks // budget.files), plan.least_window(folder)
    if not part:
        return Streaming(passes=passes, one_pass_memory=None, part_size=None, parts=None)
    return Streaming(
        passes=passes,
        one_pass_memory=one_pass_memory(plan.ranks, part, folder.writer_buffer),
        part_size=budget.window,
        parts=-(-max(file.blueprint.size for file in plan.weights) // budget.window),
    )
