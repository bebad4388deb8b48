"""The other files of the model's folder in a plan, and one warning that names those that stay behind."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from shardflow.layouts import SETTINGS_FILES
from shardflow.pipeline.companions import compare_companions, copy_companions
from shardflow.pipeline.job import DestinationChanges, Planned
from shardflow.planning.plan import Companion
from shardflow.source.fetch import ignored_weights
from shardflow.source.fetched import Surroundings
from shardflow.source.libraries import ADAPTER_CONFIG, META, PEFT, TRANSFORMERS, Library, library_of
from shardflow.source.model_folder import Contents, ModelFolder
from shardflow.source.nesting import is_pointer
from shardflow.source.private_files import Withheld
from shardflow.source.sidecars import CONFIG, MODULES, QUANTISER_FILES, is_sidecar
from shardflow.storage.errors import ChangedError
from shardflow.storage.folder import Folder, WritableFolder
from shardflow.wording import some

_NAMED = 20
"""For each reason. The result has them all."""


def with_carried_files(planned: Planned) -> Planned:
    source, around = planned.source, planned.source.surroundings
    if around is None or _address(around.folder) == _address(planned.dest):  # in place, all is there already
        return planned
    library = library_of(around.folder, _names(around, source.name), source.name)
    if library is None:
        return _warned(planned, [] if around.is_named else list(_outside_a_model_folder(planned, around)))
    contents = _contents(planned, around)
    carried, withheld = (
        [],
        {path: why for path, why in contents.withheld.items() if path not in source.ignored},
    )
    for path, file in contents.files.items():
        if why := _why_not(path, planned, around, library):
            withheld[path] = why
        else:
            carried.append(Companion(path, file))
    left_behind = dict.fromkeys(source.ignored, Withheld.WEIGHTS) | withheld
    planned = replace(planned, plan=replace(planned.plan, carried=carried), left_behind=left_behind)
    warnings = list(_loader_warnings(planned, library))
    if contents.has_broken_modules:
        warnings.append(
            f"{MODULES} is not a JSON list of modules with paths, so their weights are not published"
        )
    if not (contents.is_listed or source.manifest):
        warnings.append(
            f"{around.folder.url} cannot be listed, so only files with the usual names are published"
        )
    return _warned(_with_one_warning(planned, withheld), warnings)


def _outside_a_model_folder(planned: Planned, around: Surroundings) -> Iterator[str]:
    """Nothing more travels from there. But where it seems to be a model's after all, the user should know."""
    if CONFIG in around.files and CONFIG not in planned.plan.names:
        yield f"{around.folder.url_of(CONFIG)} is of no library that we know, so it is not published"
    elif CONFIG not in around.files and planned.target.description.config is not None:
        files = _contents(planned, around).files
        if others := [path for path in files if not _why_not(path, planned, around, TRANSFORMERS)]:
            yield f"not published, because their folder has no config of its own: {some(others, _NAMED)}"


def _address(folder: Folder) -> str:
    return folder.address_of("").rstrip("/")


def _names(around: Surroundings, checkpoint: str) -> list[str]:
    """A store without listings has not been asked for an adapter's config."""
    if not PEFT.names(checkpoint) or ADAPTER_CONFIG in around.files:
        return around.files
    try:
        return [*around.files, around.folder.open(ADAPTER_CONFIG).name]
    except (FileNotFoundError, PermissionError):
        return around.files


def _contents(planned: Planned, around: Surroundings) -> Contents:
    """Without the files that the release is made from, or has already."""
    folder, source = around.folder, planned.source
    sidecars = planned.target.keymap.source.layout.sidecars
    settings = sidecars.settings_files if sidecars else ()
    optional = [
        name for name in around.files if is_sidecar(name) or name.endswith(".py") or name in SETTINGS_FILES
    ]
    unused = [name for name in optional if name not in planned.plan.names and name not in settings]
    read = {*source.addresses, *(each.file.address for each in planned.plan.companions)}
    read -= set(map(folder.address_of, unused))
    destinations = set(map(_address, filter(None, (planned.dest, planned.elsewhere))))
    return ModelFolder(folder, _names(around, source.name), read, destinations).contents()


def _why_not(path: str, planned: Planned, around: Surroundings, library: Library) -> Withheld | None:
    plan, dest, home = planned.plan, planned.dest, _address(around.folder)
    if around.is_named and not library.names(planned.source.name):
        return Withheld.NEIGHBOUR
    if path in SETTINGS_FILES or is_pointer(path) or (path == ADAPTER_CONFIG and library is not PEFT):
        return Withheld.OTHER_LAYOUT
    if path in QUANTISER_FILES and planned.recipe["dequantize"]:
        return Withheld.QUANTISER
    if is_sidecar(path) and (library in (TRANSFORMERS, META) or CONFIG in plan.names):
        # The layout has chosen among these, and the fingerprint covers its choice.
        return Withheld.REPLACED if CONFIG in plan.names else Withheld.OTHER_LAYOUT
    if any(_overlap(path, name) for name in (*plan.names, plan.manifest)):
        return Withheld.REPLACED
    leads_into_source = dest.address_of(path).startswith(f"{home}/") and not _address(dest).startswith(
        f"{home}/"
    )
    return Withheld.DESTINATION if leads_into_source else None


def _overlap(first: str, second: str) -> bool:
    return PurePosixPath(first).is_relative_to(second) or PurePosixPath(second).is_relative_to(first)


def _loader_warnings(planned: Planned, library: Library) -> Iterator[str]:
    plan = planned.plan
    is_meant_for_it = library.config in (each.name for each in plan.carried) and plan.ranks == 1
    if is_meant_for_it and library.names(planned.source.name) and not any(map(library.finds, plan.names)):
        advice = "give --format safetensors, and leave the name as it is"
        yield f"{library.name} will not look for {plan.weights[0].name}: {advice}"


def _with_one_warning(planned: Planned, withheld: dict[str, Withheld]) -> Planned:
    """It takes in the fetch stage's warning of other weights."""
    if not withheld:
        return planned
    groups = defaultdict(list)
    for path, why in sorted(withheld.items()):
        groups[why].append(path)
    parts = [f"{some(paths, _NAMED)} ({why})" for why, paths in groups.items()]
    ignored = [ignored_weights(planned.source.ignored)] if planned.source.ignored else []
    others = tuple(warning for warning in planned.target.warnings if warning not in ignored)
    warning = "; ".join([*ignored, f"not published: {'; '.join(parts)}"])
    return replace(planned, target=replace(planned.target, warnings=(*others, warning)))


def _warned(planned: Planned, warnings: list[str]) -> Planned:
    return replace(planned, target=replace(planned.target, warnings=(*planned.target.warnings, *warnings)))


def copy_carried(
    changes: DestinationChanges, staging: WritableFolder, memory: int
) -> tuple[DestinationChanges, dict[str, int]]:
    """Each is compared at once. One that has changed, as a run's metrics do, is left behind with a warning.

    Also returns the CRC-32 of each."""
    crcs: dict[str, int] = {}
    changed = []
    for each in changes.carry:
        try:
            crcs |= copy_companions([each], staging, memory, lambda done, total: None)
            compare_companions([each], staging, memory)
        except ChangedError:
            changed.append(each.name)
        finally:
            staging.close()
        if each.name in changed:
            staging.remove(each.name)
    warnings = [f"not published, because it changed during the run: {some(changed)}"] if changed else []
    carry = [each for each in changes.carry if each.name not in changed]
    return replace(changes, carry=carry, warnings=[*changes.warnings, *warnings]), crcs
