"""Verifying what has been published: against its manifest, and against a source."""

import contextlib
from dataclasses import replace

from shardflow.errors import RequestError, VerificationError, storage_errors
from shardflow.layouts import LAYOUTS
from shardflow.layouts.hf import HF
from shardflow.layouts.layout import Layout
from shardflow.layouts.plain import declared_layout
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.mapping.key_rules import KeptNames
from shardflow.mapping.mapper import map_unchecked
from shardflow.mapping.yielding import named_by_rules
from shardflow.models.configs import parse_json
from shardflow.pipeline import stages
from shardflow.pipeline.earlier_releases import KEPT_AT_FIRST
from shardflow.pipeline.job import Job
from shardflow.planning.targeting import resolve_target
from shardflow.progress import Progress
from shardflow.schema.checksums import checksum_problems
from shardflow.schema.manifest import SUFFIX, Findings, Manifest, manifest_names, read_manifest
from shardflow.schema.recipe import Recipe
from shardflow.schema.results import Verification
from shardflow.source.candidates import stem
from shardflow.source.fetched import Source
from shardflow.source.sidecars import CONFIG
from shardflow.storage.folder import Folder
from shardflow.storage.locate import locate
from shardflow.wording import count


def verify_release(request: Recipe, against: str | None, progress: Progress) -> Verification:
    """`request.source` is the release: a folder, a manifest, or any file that a manifest lists.

    It is read with `dest_option`, as it was written, and `against` with `source_option`."""
    if against is None and (request.adapter or request.average_with):
        raise RequestError("--adapter and --average-with mean nothing without --against")
    options = request.dest_option or ({} if against else request.source_option)
    with storage_errors():
        folder, target = locate(request.source, options, "--dest-option")
        with contextlib.closing(folder):
            releases = _find(folder, target)
            comparison = None
            if against is None:
                records = list(
                    {file.name: file for release in releases.values() for file in release.files}.values()
                )
                if problems := checksum_problems(folder, records, request.memory, progress):
                    advice = "To repair it, run its conversion again with --overwrite."
                    raise VerificationError(f"{folder.url} does not match its manifest", problems, advice)
            elif len(releases) > 1:
                raise RequestError(
                    f"{folder.url} holds {len(releases)} releases", releases, "Name one manifest."
                )
            else:
                (release,) = releases.values()
                against, comparison = _compare(folder, release, request, against, progress)
    return Verification(
        manifests=tuple(map(folder.url_of, releases)),
        files=tuple(file for release in releases.values() for file in release.files),
        against=against,
        comparison=comparison,
    )


def _find(folder: Folder, target: str | None) -> dict[str, Manifest]:
    files = folder.files()
    names = [name for name in manifest_names(files) if name == target or not (target or "").endswith(SUFFIX)]
    releases = {name: read_manifest(folder, name) for name in names}
    if target is not None and target not in releases:
        releases = {
            name: r for name, r in releases.items() if target in (r.name, *(file.name for file in r.files))
        } or {name: r for name, r in releases.items() if target in files and r.name == stem(target)}
    if releases:
        return releases
    url = folder.url_of(target) if target else folder.url
    if target is not None and target not in files:
        raise RequestError(f"{url} does not exist")
    raise RequestError(f"{url} has no manifest (NAME{SUFFIX}), so it is not a complete release")


def _compare(
    folder: Folder, release: Manifest, request: Recipe, against: str, progress: Progress
) -> tuple[str, Findings]:
    """Work out afresh, from the manifest's recipe, what the source should have become."""
    from shardflow.verifier.published import check_published

    rules = release.declaration
    if (layout := declared_layout(rules, False) if rules else LAYOUTS.get(release.layout)) is None:
        raise RequestError(f"the release is in the layout {release.layout}. Upgrade shardflow to compare it")

    means = request.model_dump(include={"device", "memory", "source_option"})
    fields = {field: value for field, value in release.recipe.items() if field in Recipe.model_fields}
    # The same weights may come in another form than they did then, so that is detected anew.
    has_table = release.model or release.family
    was = release.source.layout if not has_table and release.source.layout in LAYOUTS else None
    fields |= {"source_tp": None, "source_layout": was, "layout": None}
    fields |= {"layout_option": release.variant or fields.get("layout_option")}
    recipe = Recipe(**fields | means | _inputs(release, request) | {"source": against})
    with Job(recipe, progress) as job:
        source = stages.fetch(job)
        if release.recipe.get("source_tp") and source.url.startswith(f"{release.source.url}."):
            job.recipe = recipe.model_copy(update={"source_tp": release.source.tp})  # the ranks beside X.pt
            source = stages.fetch(job)
        # The release knows its model, so whatever --model told then need not be told again.
        description = replace(
            source.description, origin="the manifest", model=release.model, family=release.family
        )
        if release.source.quantisation and not (description.config or {}).get("quantization_config"):
            config = {**(description.config or {}), "quantization_config": release.source.quantisation}
            description = replace(description, config=config)
        if recipe.training_state and description.config is None and CONFIG in folder.files():
            description = replace(
                description, config=parse_json(folder.open(CONFIG).read(), folder.url_of(CONFIG))
            )
        certain = source.count_is_certain or len(source.ranks) == release.source.tp
        source = replace(source, description=description, count_is_certain=certain, stated_target=layout)
        if rules and release.source.layout == release.layout and not source.manifest:
            source = replace(source, stated_source=layout)
        elif not rules:
            source = replace(source, stated_source=source.stated_source or _layout_then(release, source))
        try:
            mapped = map_unchecked(source, job.recipe, _kept_names(release, source, recipe))
            target = resolve_target(source, mapped, recipe, "check", lambda row: release.spared.get(row.key))
        except RequestError as error:
            headline = f"the release cannot have been made from {source.url}"
            raise VerificationError(headline, error.problems or [error.headline]) from None
        findings = check_published(folder, release.files, source, target.keymap, recipe, progress)
        expected = target.resumption.small_files if target.resumption else {}
        if odd := [name for name, data in expected.items() if folder.open(name).read() != data]:
            problems = [f"{name} is not what the source's training state gives" for name in odd]
            raise VerificationError(f"the output does not match {source.url}", problems)
        return source.url, findings


def _inputs(release: Manifest, request: Recipe) -> dict[str, tuple[str, ...]]:
    """They are read where they were, unless the request says where they are now."""
    found = {}
    for name, role in (("average_with", "averaged"), ("adapter", "adapter")):
        then = tuple(each.url for each in release.inputs if each.role == role)
        found[name] = getattr(request, name) or then
        if len(found[name]) != len(then):
            given = f"--{name.replace('_', '-')} is given {count(len(found[name]), 'time')}"
            raise RequestError(f"{given}, but the release was made with {len(then)}")
    return found


def _layout_then(release: Manifest, source: Source) -> Layout | None:
    """Where neither a source's keys nor its files would tell it."""
    if source.manifest and source.manifest.layout == TRANSFORMERS.name:
        return None
    if release.source.layout == TRANSFORMERS.name and len(source.ranks) > 1 and not source.manifest:
        return TRANSFORMERS
    return HF if release.family and len(source.ranks) == 1 else None


def _kept_names(release: Manifest, source: Source, recipe: Recipe) -> KeptNames:
    if release.config_check is None:
        return KEPT_AT_FIRST
    return KeptNames(named_by_rules(source, recipe), frozenset(release.own_keys).__contains__)
