"""The fetch stage: find a checkpoint's files, pin them, and read their headers."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from shardflow.errors import RequestError
from shardflow.formats import DCP, TORCH, dcp_reader
from shardflow.formats.metadata import NO_METADATA, combined
from shardflow.layouts import SETTINGS_FILES
from shardflow.schema.manifest import FileRecord, Manifest, manifest_names, read_manifest
from shardflow.schema.recipe import Recipe
from shardflow.source.candidates import Candidate, candidates, is_trainer_state, state_files, stem
from shardflow.source.discovery import Found, discover
from shardflow.source.expert_ranks import are_expert_ranks, join_ranks
from shardflow.source.fetched import Source, Surroundings
from shardflow.source.file_names import is_state_file
from shardflow.source.headers import Headers, read_ranks
from shardflow.source.late_files import late_file_warnings
from shardflow.source.layout_files import stated_layout
from shardflow.source.libraries import ADAPTER_CONFIG, PEFT
from shardflow.source.model_code import without_private_code
from shardflow.source.nesting import (
    around_zero_step,
    is_pointer,
    without_rank_folder,
)
from shardflow.source.pipeline_stages import check_stated_tp, count_stages, virtual_stages
from shardflow.source.scope import Scope, scope_inside, scope_of
from shardflow.source.sidecars import (
    Description,
    describe,
    is_sidecar,
    read_settings_file,
    sidecar_folder,
)
from shardflow.source.state_files import split_off_megatrons, split_off_state, with_state_files
from shardflow.source.trainer_folders import MODEL_FOLDER, around_fsdp_folder, fsdp_folders, weights_folder
from shardflow.source.zero import read_zero
from shardflow.source.zero_files import MODEL_FILE, UNIVERSAL_FOLDER, sort_files
from shardflow.storage.folder import Folder, is_hidden
from shardflow.storage.locate import locate, locate_folder
from shardflow.wording import is_text, some

_WEIGHTS_ONLY = "weights only: cannot resume training ({} not read)"
_UNMERGED = (
    "transformers would apply the adapter in this folder, so the base alone is another model. To keep the "
    "fine-tune, give the folder as --adapter too"
)


def locate_source(recipe: Recipe) -> tuple[Folder, str | None]:
    url = around_fsdp_folder(recipe.source) if recipe.training_state else recipe.source
    folder, target = locate(without_rank_folder(url), recipe.source_option)
    if target is None and (around := around_zero_step(recipe.source, folder)):
        return locate_folder(around[0], recipe.source_option), around[1]
    return folder, target


def read_source(
    folder: Folder,
    target: str | None,
    recipe: Recipe,
    is_published: Callable[[Folder, Candidate], bool] = lambda folder, candidate: False,
) -> Source:
    """`is_published` tells whether this request has a release of a file that was taken for the model."""
    scope = scope_of(folder, target)
    if _is_universal(scope) and is_published(
        home := scope.home(folder), Candidate(stem(MODEL_FILE), MODEL_FILE)
    ):
        source = _read_scope(home, Scope(own_files := home.files(), list(own_files), None), recipe)
        warning = f"the release holds the weights of {MODEL_FILE}. --overwrite publishes the float32 masters"
        return replace(source, warnings=(*source.warnings, warning))
    if target or scope.inner:
        return _read_scope(folder, scope, recipe)
    own = candidates(scope.own)
    if not all(is_trainer_state(candidate.label) for candidate in own):
        return _read_scope(folder, scope, recipe)
    if len(own) == 1 and is_published(folder, own[0]):
        advice = " If the folder holds a model, --overwrite publishes that"
    elif inner := weights_folder(folder, own):
        return _read_weights_folder(folder, scope, inner, recipe)
    else:
        advice = ""
    source = _read_scope(folder, scope, recipe)
    warning = f"{own[0].label} is training state, not a model.{advice}".rstrip(".")
    return replace(source, warnings=(*source.warnings, warning))


def _is_universal(scope: Scope) -> bool:
    """Of stage 1 or 2, whose model file has weights too."""
    return MODEL_FILE in scope.own and any(name.startswith(f"{UNIVERSAL_FOLDER}/") for name in scope.own)


def _read_scope(folder: Folder, scope: Scope, recipe: Recipe) -> Source:
    headers = Headers(folder, scope.listing)
    found = _discover(scope, headers, recipe.source_tp)
    manifest_name, manifest = ("", scope.manifest) if scope.manifest else _manifest_of(headers, found)
    source = _read_weights(scope, headers, found, manifest)
    if source.numbered:
        warnings = check_stated_tp(source.url, recipe.source_tp, len(source.ranks), source.pp)
        source = replace(source, warnings=(*source.warnings, *warnings))
    source = _with_checksums(source, headers, found)
    source = _with_neighbours(source, folder, scope, found, bool(recipe.adapter))
    source = _with_surroundings(source, scope, headers, found, recipe)
    own = [*(file.name for file in source.files), found.beside, manifest_name, scope.named_by]
    source = replace(source, addresses={*source.addresses, *map(folder.address_of, filter(None, own))})
    is_the_folders = found.kind != "files" or found.name in ("model", "pytorch_model")
    return with_training(source, headers if is_the_folders else None) if recipe.training_state else source


def with_training(source: Source, headers: Headers | None) -> Source:
    """`headers` are those of the folder whose files may hold the state."""
    index, is_dcp = source.ranks[0], source.format == DCP.name
    if headers and is_dcp and (megatrons := split_off_megatrons(source.url, index, source.files, headers)):
        weights, saved = megatrons
    else:
        weights, saved = split_off_state(index)
        saved = with_state_files(saved, source.files, headers) if headers else saved
    addresses = {*source.addresses, *(file.address for file in saved.files)}
    return replace(source, ranks=[weights, *source.ranks[1:]], training=saved, addresses=addresses)


def _discover(scope: Scope, headers: Headers, tp: int | None) -> Found:
    inner = scope.inner
    found = discover(
        scope.home(headers.folder),
        scope.own,
        scope.target,
        lambda name: headers.holds_weights(inner + name),
        lambda name: headers.world_of(inner + name),
        lambda name: headers.holds_whole_tensors(inner + name),
        tp,
    ).within(inner)
    return replace(found, name=scope.manifest.name) if scope.manifest else found


def _read_weights(scope: Scope, headers: Headers, found: Found, manifest: Manifest | None) -> Source:
    folder, names = headers.folder, [name for rank in found.ranks for name in rank]
    if found.nameless or found.kind == "dcp":
        url = scope.home(folder).url
    else:
        url = folder.url_of(names[0] if len(names) == 1 and not found.numbering else found.name)
    if found.kind == "dcp":
        data, index = dcp_reader.read(folder, names, headers.pin)
        container, ranks, is_certain, metadata = DCP, [index], True, NO_METADATA
        warnings = late_file_warnings(scope.listing, names, [file.name for file in data])
        names = [*(file.name for file in data), *names]
    elif found.kind == "zero":
        own = sort_files(scope.home(folder), [name.removeprefix(scope.inner) for name in names])
        index = read_zero(url, own, headers, scope.inner)
        container, ranks, is_certain, metadata, warnings = TORCH, [index], True, NO_METADATA, []
    else:
        ranks, is_certain = read_ranks(url, found, manifest, headers)
        container, warnings = headers.read(names[0])[0], []
        metadata = combined(headers.read(name)[2] for name in names)
    first = names[0].removeprefix(scope.inner)
    pp = found.pp if found.pp > 1 else count_stages(url, first, ranks)
    pp, ep = (1, pp) if found.ep == 1 and are_expert_ranks(first, ranks) else (pp, found.ep)
    virtual = len(virtual_stages(ranks)) if pp > 1 else 1
    ranks, copies = join_ranks(first, ranks, pp, ep)
    if odd := [key for rank in ranks for path in rank if not is_text(key := ".".join(path))]:
        raise RequestError(f"cannot read {url}", [f"the key {key!a} is not valid text" for key in odd])
    files, numbered = list(map(headers.pin, names)), found.numbering is not None
    is_certain = is_certain or found.count_is_certain
    source = Source(url, found.name, container.name, files, ranks, numbered, is_certain, manifest, pp, copies)
    return replace(
        source,
        ep=ep,
        virtual_stages=virtual,
        savers=found.savers,
        metadata=metadata,
        warnings=tuple(warnings),
    )


def _with_checksums(source: Source, headers: Headers, found: Found) -> Source:
    listed = _checked_records(source.manifest, found) if source.manifest else []
    records = {headers.pin(record.name): record for record in listed}
    warnings = tuple(
        f"{file.name} was rewritten after it was published, so its checksum is not checked"
        for file, record in records.items()
        if record.size != file.size
    )
    checksums = {file: r.checksum for file, r in records.items() if r.checksum and r.size == file.size}
    return replace(source, checksums=checksums, warnings=(*source.warnings, *warnings))


def _with_neighbours(source: Source, folder: Folder, scope: Scope, found: Found, merges: bool) -> Source:
    """Other weights and training state lie in the folder too, and are not read."""
    files, read = list(scope.listing), {file.name for file in source.files}
    ignored = list(found.ignored)
    if not (scope.target or scope.inner):
        ignored += filter(is_pointer, files)
        ignored += [f"{name}/" for name in fsdp_folders(folder)] if any(map(is_trainer_state, files)) else []
    ignored = [name for name in ignored if not (merges and PEFT.finds(name))]
    if ignored:
        warnings = [ignored_weights(ignored), *([_UNMERGED] if _has_an_adapter(files, ignored) else [])]
        source = replace(source, ignored=tuple(ignored), warnings=(*source.warnings, *warnings))
    unread = tuple(name for name in state_files(files, found.name) if name not in read)
    if unread and found.kind == "dtensors" and not is_state_file(found.name):
        source = replace(source, resume_warnings=(_WEIGHTS_ONLY.format(some(unread, 2)),))
    return replace(source, unread=unread)


def ignored_weights(names: Iterable[str]) -> str:
    return f"ignored other weights in the folder: {some(names)}"


def _has_an_adapter(files: list[str], ignored: list[str]) -> bool:
    return ADAPTER_CONFIG in files and any(PEFT.finds(name) for name in ignored)


def _with_surroundings(
    source: Source, scope: Scope, headers: Headers, found: Found, recipe: Recipe
) -> Source:
    folder, files = headers.folder, list(scope.listing)
    paths = {name: scope.inner + name for name in SETTINGS_FILES if scope.inner + name in scope.listing}
    settings_files = {name: read_settings_file(headers.pin(path)) for name, path in paths.items()}
    is_named = (
        scope.target is not None and source.manifest is None and found.kind == "files" and not source.numbered
    )
    around = Surroundings(*sidecar_folder(folder, files, found.kind != "files"), is_named)
    description = describe(around.folder, around.files, settings_files, recipe, is_named)
    addresses = set(map(folder.address_of, [*paths.values(), *filter(is_sidecar, files)]))
    return with_description(replace(source, addresses=addresses, surroundings=around), description, recipe)


def with_description(source: Source, description: Description, recipe: Recipe) -> Source:
    description = without_private_code(description)
    return replace(
        source,
        addresses={*source.addresses, *(sidecar.address for sidecar in description.sidecars.values())},
        description=description,
        warnings=(*source.warnings, *description.warnings),
        stated_source=stated_layout(recipe.source_layout, recipe, description.config),
        stated_target=stated_layout(recipe.layout, recipe, description.config),
    )


def _checked_records(manifest: Manifest, found: Found) -> list[FileRecord]:
    """DCP's chunks have CRCs of their own, and a data file's would need its optimizer state read too."""
    role = "index" if found.kind == "dcp" else "weights"
    return [record for record in manifest.files if record.role == role]


def _read_weights_folder(folder: Folder, scope: Scope, inner: str, recipe: Recipe) -> Source:
    """A model/ folder is a source of its own, whereas the sidecars of an FSDP folder lie around it."""
    if inner == MODEL_FOLDER:
        source = read_source(folder.child(inner), None, recipe)
    else:
        source = _read_scope(folder, scope_inside(folder, scope.listing, inner), recipe)
    beside = sorted(f"{name}/" for name in folder.children() if name != inner and not is_hidden(name))
    beside += sorted(filter(is_trainer_state, scope.own))
    warnings = [_WEIGHTS_ONLY.format(some(beside))] if beside else []
    unread = tuple(dict.fromkeys([*source.unread, *beside]))
    return replace(source, resume_warnings=(*source.resume_warnings, *warnings), unread=unread)


def _manifest_of(headers: Headers, found: Found) -> tuple[str, Manifest | None]:
    """The manifest that lists these weights and its name, if they are a release."""
    names, numbered = {name for rank in found.ranks for name in rank}, found.numbering is not None
    # Most files carry their release's name, which saves opening every manifest of a long training run.
    anonymous = found.nameless or (not numbered and found.name in ("model", "pytorch_model"))
    for name in manifest_names(headers.listing):
        if anonymous or name.startswith(f"{found.name}."):
            manifest = read_manifest(headers.folder, name)
            listed = {record.name for record in _checked_records(manifest, found)}
            if {each for each in listed if each in names or not is_trainer_state(each)} == names or (
                numbered and listed & names
            ):
                return name, manifest
    return "", None
