"""Releases that an earlier version made of the same request. They still count as published."""

import contextlib
from collections.abc import Collection
from dataclasses import replace

from shardflow.errors import Objection, RequestError
from shardflow.index.entries import Index, Value
from shardflow.index.key_names import YIELDING
from shardflow.layouts.hf import HF
from shardflow.layouts.plain import PLAIN
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.config_check import check_config
from shardflow.mapping.identify import identify
from shardflow.mapping.key_rules import KeptNames, usual_unwrapping
from shardflow.mapping.mapper import map_source, map_unchecked
from shardflow.mapping.references import kept_names
from shardflow.mapping.remap import remap_keys
from shardflow.models.configs import rotary
from shardflow.pipeline.fingerprint import changed_options
from shardflow.pipeline.job import Job, Planned
from shardflow.pipeline.preflight import plan_release
from shardflow.schema.manifest import SUFFIX, Manifest, manifest_names, read_manifest
from shardflow.schema.recipe import Recipe
from shardflow.source.candidates import Candidate
from shardflow.source.fetched import Source
from shardflow.storage.folder import Folder
from shardflow.storage.locate import locate_writable
from shardflow.wording import some

KEPT_AT_FIRST = KeptNames(YIELDING)
"""The default remap of a release whose manifest has no `config_check`."""
_DCP_MANIFEST = f"model{SUFFIX}"


def is_published(recipe: Recipe, folder: Folder, candidate: Candidate) -> bool:
    """For a file that was taken for a folder's model: whether its release is there, and may stay."""
    if recipe.dest is None or recipe.overwrite:
        return False
    with contextlib.closing(locate_writable(recipe.dest, recipe.dest_option)) as dest:
        try:
            if recipe.name is None and _DCP_MANIFEST in dest.files():  # --overwrite has published the model
                return False
            release = read_manifest(dest, (recipe.name or candidate.name) + SUFFIX)
        except (RequestError, FileNotFoundError):
            return False
    now = [(file.name, file.size, file.identity) for file in map(folder.open, candidate.files())]
    then = [(file.name, file.size, file.identity) for file in release.source.files]
    return now == then and not changed_options(recipe, release)


def map_as_published(job: Job, source: Source) -> MappedSource | None:
    """The source as it was understood when its release was made, if that was otherwise than now.

    It carries an objection, so it can lead to that release, but never to a new one."""
    recipe = job.recipe
    if recipe.dest is None or recipe.overwrite or recipe.has_formulas:
        return None
    earlier, faults = _as_first_read(source, recipe)
    description = source.description
    may_be_renamed = source.stated_target is HF and description.config is not None and not description.model
    if not (faults or may_be_renamed):
        return None
    with contextlib.closing(locate_writable(recipe.dest, recipe.dest_option)) as dest:
        if not manifest_names(dest.files()):
            return None
    try:
        mapped = map_unchecked(earlier, recipe, KEPT_AT_FIRST)
        planned = plan_release(job, earlier, mapped)
        release = read_manifest(planned.dest, planned.plan.manifest)
    except (RequestError, FileNotFoundError):
        return None
    is_earlier = release.config_check is None if faults else release.layout_was_named is None
    if not is_earlier or release.fingerprint != planned.fingerprint:
        return None
    if may_be_renamed and not faults and map_source(source, recipe).identity.family:
        faults.append("has other names than save_pretrained writes")
    if not faults:
        return None
    fit = check_config(earlier, mapped, recipe).fit
    objection = Objection(f"the release {' and '.join(faults)}. --overwrite makes it anew")
    return replace(mapped, fit=replace(fit, objections=(objection, *fit.objections)))


def _as_first_read(source: Source, recipe: Recipe) -> tuple[Source, list[str]]:
    """And what would be wrong with a release of that."""
    description, faults = source.description, []
    if recipe.default_remap and _has_other_keys(source.ranks[0], recipe, kept_names(source, recipe)):
        faults.append("has keys that are not the model's")
    if _was_taken_for_plain(source, recipe):
        faults.append("lacks the model's config")
    elif _was_taken_for_hf(source):
        source = replace(source, stated_source=HF)
        faults.append("has a trainer's keys beside transformers' config")
    if (then := description.earlier_sidecars) is not None:
        now = description.sidecars
        changed = [name for name in then | now if then.get(name) != now.get(name)]
        description = replace(description, sidecars=then, warnings=())
        faults.append(f"has other sidecars than it would get now ({some(changed)})")
    config = description.config or {}
    first_read = {name: value for name, value in config.items() if name != "rope_scaling"}
    layout = source.stated_target
    if config.get("rope_parameters") and rotary(first_read) != rotary(config) and layout and layout is not HF:
        description = replace(description, config=first_read)
        faults.append("was made without regard to the config's rope_scaling")
    return replace(source, description=description), faults


def _was_taken_for_plain(source: Source, recipe: Recipe) -> bool:
    """As a type was whose keys on disk look like another layout's."""
    if source.description.config is None or source.description.model is not None:
        return False
    with contextlib.suppress(RequestError):
        if identify(source, remap_keys(source.url, source.ranks, recipe).ranks, recipe).layout is PLAIN:
            return map_source(source, recipe).identity.layout is HF
    return False


def _was_taken_for_hf(source: Source) -> bool:
    """As the mixtures of experts of Megatron and torchtitan were, if a config described them."""
    if source.description.config is None or source.stated_source or source.manifest:
        return False
    return any(
        path[-1].endswith((".linear_kv_up_proj.weight", ".router.gate.weight")) for path in source.ranks[0]
    )


def _has_other_keys(index: Index, recipe: Recipe, kept: KeptNames) -> bool:
    if kept.is_own is None and not any(
        name in segment for path in index for segment in path for name in YIELDING
    ):
        return False
    now, then = (usual_unwrapping(index, recipe, names) for names in (kept, KEPT_AT_FIRST))
    return any(
        now.key(path) != then.key(path) for path, entry in index.items() if not isinstance(entry, Value)
    )


def shortcomings(release: Manifest, planned: Planned, present: Collection[str]) -> list[str]:
    """Where a release with the same fingerprint falls short of what would be published now."""
    sizes, found = {file.name: file.size for file in release.files}, []
    if {(key.source, key.to) for key in release.key_map if key.to} != {
        (key.source, key.to) for key in planned.target.keys if key.to
    }:
        found.append("has other keys")
    elif cast := [key for key in planned.target.spared if key not in release.spared]:
        found.append(f"has cast what must stay precise ({some(cast)})")
    elif any(sizes.get(file.name) != file.blueprint.size for file in planned.plan.weights):
        found.append("has other metadata or dtypes in its weight files")
    own = {file.name for file in release.files if not file.kept}
    stale = [
        each.name
        for each in planned.plan.carried
        if (sizes[each.name] != each.file.size if each.name in own else each.name not in present)
        and not planned.dest.obstacle(each.name)
    ]
    found += [f"lacks the source's present {some(stale)}"] if stale else []
    wanted = {*planned.plan.names, *(each.name for each in planned.plan.carried)}
    surplus = [file.name for file in release.files if file.role == "sidecar" and file.name in own - wanted]
    return [*found, f"still has {some(surplus)}"] if surplus else found
