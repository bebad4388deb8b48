"""What publishing a plan would do to the files that are already at the destination."""

import contextlib
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardflow.errors import RequestError, VerificationError, refusal
from shardflow.pipeline.companions import compare_companions
from shardflow.pipeline.earlier_releases import shortcomings
from shardflow.pipeline.job import DestinationChanges, Job, Planned
from shardflow.planning.plan import Companion, Plan, SmallFile
from shardflow.schema.checksums import checksum_problems
from shardflow.schema.manifest import FileRecord, Manifest, manifest_names, read_manifest
from shardflow.source.fetched import Source
from shardflow.source.record import all_inputs
from shardflow.source.sidecars import CONFIG, is_sidecar
from shardflow.storage.checksum import checksum_text
from shardflow.storage.copying import crc_of, same_bytes
from shardflow.storage.folder import Folder, Stat
from shardflow.storage.journal import journal_names
from shardflow.tokenizer.archives import ARCHIVES, ENCODER
from shardflow.wording import either, size_text, some

_PLACEHOLDER_SIZE = 1 << 14


@dataclass(frozen=True)
class _Releases:
    """Those that lie at the destination."""

    displaced: dict[str, Manifest]
    """The ones that ours would replace, by their manifest's name."""
    staying: dict[str, FileRecord]
    """The files of the others."""
    retiring: set[str]
    """The files that would go with the displaced ones."""


class Destination:
    """One run's looks at it. A dry run takes the answer to every question that reads files to be yes."""

    def __init__(self, job: Job, planned: Planned) -> None:
        self._job, self._planned, self._folder, self._plan = job, planned, planned.dest, planned.plan
        self._checked: dict[object, bool] = {}

    def first_look(self) -> DestinationChanges | None:
        """Refuse, or find the release, without writing so much as a lease. None while the destination is in
        another run's hands, living or dead: only the lease's holder can judge it then."""
        present = self._folder.files()
        if not journal_names(present):
            return self.survey(present)
        if not self._job.recipe.dry_run:
            return None
        self._raise_objections()
        warning = "another run is writing to the destination, or died there, so its files were not looked at"
        plan = self._plan
        return DestinationChanges(
            write=plan.small, warnings=[warning], copy=plan.companions, carry=plan.carried
        )

    def survey(self, present: dict[str, Stat]) -> DestinationChanges:
        """Raises RequestError with all that is in the way. `present` gains what matters in folders inside."""
        lookalikes = _lookalikes(self._planned, present)
        previous = _manifest(self._folder, self._plan.manifest) if self._plan.manifest in present else None
        listed = [file.name for file in previous.files] if previous else []
        present |= self._folder.nested(
            [*self._plan.names, *listed, *(each.name for each in self._plan.carried)]
        )
        is_whole = not lookalikes and all(name in present for name in listed)
        is_same = previous is not None and self._is_same(previous, present, is_whole)
        if previous and is_same and is_whole:
            warnings = [objection.summary for objection in self._planned.target.objections]
            if not warnings and (lacks := shortcomings(previous, self._planned, present)):
                warnings.append(f"the release {' and '.join(lacks)}. --overwrite brings it up to date")
            return DestinationChanges(published=previous, warnings=warnings)
        self._raise_objections()

        releases = _releases(self._planned, present, previous, lookalikes)
        changes = self._changes(present, releases)
        blockers = self._blockers(changes, releases, lookalikes)
        clashes = [] if self._job.recipe.overwrite else _clashes(self._planned, changes, releases, is_same)
        if problems := [*blockers, *clashes, *_lack_of_room(self._planned, changes)]:
            advice = "Give --overwrite to replace it." if clashes else ""
            advice = "Choose another destination or --name." if blockers else advice
            raise RequestError(f"cannot publish to {self._folder.url}", problems, advice)
        return changes

    def _raise_objections(self) -> None:
        if objections := self._planned.target.objections:
            raise refusal(f"cannot convert {self._planned.source.url}", objections)

    def _is_same(self, release: Manifest, present: dict[str, Stat], is_whole: bool) -> bool:
        """The same release may be made again to restore missing files, but one that was edited is someone's
        work. Its files are read only where the answer decides whether they are replaced, and only once."""
        recipe, files = self._job.recipe, [file for file in release.files if file.name in present]
        resized = any(present[file.name].size != file.size for file in files)
        if resized or release.fingerprint != self._planned.fingerprint:
            return False
        if recipe.overwrite and (
            self._planned.target.objections or shortcomings(release, self._planned, present)
        ):
            return False
        if recipe.dry_run or (is_whole and not recipe.overwrite):
            return True
        versions = tuple((file, present[file.name].identity or object()) for file in files)
        if versions not in self._checked:
            check = self._matches_inputs if is_whole else self._is_undamaged
            self._checked[versions] = check(files)
        return self._checked[versions]

    def _is_undamaged(self, files: list[FileRecord]) -> bool:
        return not checksum_problems(self._folder, files, self._job.recipe.memory, self._job.progress)

    def _matches_inputs(self, files: list[FileRecord]) -> bool:
        """A fingerprint knows an input only by its size and version, and a rewrite may keep both."""
        from shardflow.verifier.published import check_published

        recipe, planned = self._job.own_share, self._planned
        carried = [
            each
            for each in self._plan.carried
            if any(each.name == file.name and not file.kept for file in files)
        ]
        with contextlib.closing(self._folder.child("")) as folder:
            try:
                compare_companions([*self._plan.companions, *carried], folder, recipe.memory)
                check_published(
                    folder, files, planned.source, planned.target.keymap, recipe, self._job.progress
                )
            except VerificationError:
                return False
        return True

    def _changes(self, present: dict[str, Stat], releases: _Releases) -> DestinationChanges:
        remaining = {name: stat for name, stat in present.items() if name not in releases.retiring}
        write, keep, warnings = _small_files(self._planned, remaining)
        copy = [each for each in self._plan.companions if not self._lies_there(each, remaining)]
        changes = DestinationChanges(write=write, keep=keep, warnings=warnings, copy=copy)
        changes = self._with_carried(changes, remaining, releases)
        names = [self._plan.manifest, *releases.displaced, *sorted(releases.retiring)]
        names += _new_names(self._plan, changes)
        return replace(changes, retire={name: present[name] for name in names if name in present})

    def _with_carried(
        self, changes: DestinationChanges, present: dict[str, Stat], releases: _Releases
    ) -> DestinationChanges:
        """Nobody asked for these by name, so they never replace a file, nor stop the run."""
        carry, already, hindered = [], [], []
        for each in self._plan.carried:
            if self._folder.obstacle(each.name):
                hindered.append(each.name)
            elif self._lies_there(each, present):
                already.append(each)
            elif each.name in present or each.name in releases.staying:
                hindered.append(each.name)
            else:
                carry.append(each)
        warnings = (
            [f"not published, because something else has that name there: {some(hindered)}"]
            if hindered
            else []
        )
        return replace(changes, carry=carry, carried_already=already, warnings=[*changes.warnings, *warnings])

    def _lies_there(self, companion: Companion, present: dict[str, Stat]) -> bool:
        recipe, there = self._job.recipe, present.get(companion.name)
        if there is None or there.size != companion.file.size:
            return False
        return recipe.dry_run or same_bytes(companion.file, self._folder.open(companion.name), recipe.memory)

    def _blockers(self, changes: DestinationChanges, releases: _Releases, lookalikes: set[str]) -> list[str]:
        """What not even --overwrite gets past."""
        restored = {
            each.name for each in changes.copy if self._restores(each, releases.staying.get(each.name))
        }
        touched = dict.fromkeys([*changes.retire, *(each.name for each in changes.copy)])
        shared = [name for name in touched if name in releases.staying and name not in restored]
        foreign = sorted(lookalikes - releases.retiring)
        return [
            *_companion_blockers(self._planned, changes.copy, releases.retiring),
            *(
                f"{name} is part of the source, which is never changed"
                for name in _inputs(self._planned, changes.retire)
            ),
            *(f"{name} would change under another release, which lists it" for name in shared),
            *filter(None, map(self._folder.obstacle, _new_names(self._plan, changes))),
            *(
                f"{name} is not ours, and a consumer would take it for part of this release"
                for name in foreign
            ),
        ]

    def _restores(self, companion: Companion, record: FileRecord | None) -> bool:
        """A companion that another release lists may be restored, with the very bytes that it records."""
        recipe = self._job.recipe
        if record is None or record.size != companion.file.size:
            return False
        return recipe.dry_run or checksum_text(crc_of(companion.file, recipe.memory).value) == record.checksum


def _loaded(plan: Plan) -> list[str]:
    return [file.name for file in plan.weights] + [file.name for file in plan.small if file.role == "index"]


def _new_names(plan: Plan, changes: DestinationChanges) -> list[str]:
    return [
        *(file.name for files in (plan.weights, changes.write, changes.copies) for file in files),
        plan.manifest,
    ]


def _lookalikes(planned: Planned, present: dict[str, Stat]) -> set[str]:
    """The files that a consumer would load with ours, or in their place."""
    naming, loaded = planned.target.keymap.target.layout.naming, _loaded(planned.plan)
    others = (name for name in present if name not in loaded and "/" not in name)
    return {name for name in others if naming.mistakable(name, planned.plan.name, loaded)}


def _releases(
    planned: Planned, present: dict[str, Stat], previous: Manifest | None, lookalikes: set[str]
) -> _Releases:
    """Other manifests are opened only where their files could be in our way."""
    dest, plan = planned.dest, planned.plan
    displaced = {plan.manifest: previous} if previous else {}
    staying: dict[str, FileRecord] = {}
    is_contested = (
        previous
        or plan.companions
        or {*lookalikes, *plan.names, *(c.name for c in plan.carried)} & set(present)
    )
    for name in manifest_names(present) if is_contested else ():
        if name == plan.manifest or (other := _manifest(dest, name)) is None:
            continue
        if _owned(other) & {*_loaded(plan), *lookalikes}:
            displaced[name] = other
        else:
            staying |= {file.name: file for file in other.files}
    owned = {name for release in displaced.values() for name in _owned(release)}
    present |= dest.nested(owned - set(present))
    inputs = _input_addresses(planned)
    retiring = {name for name in owned - set(staying) if dest.address_of(name) not in inputs}
    return _Releases(displaced, staying, {name for name in retiring if not dest.obstacle(name)})


def _input_addresses(planned: Planned) -> set[str]:
    sidecars = {sidecar.address for sidecar in planned.source.description.sidecars.values()}
    return sidecars | {each.file.address for each in (*planned.plan.companions, *planned.plan.carried)}


def _inputs(planned: Planned, files: dict[str, Stat]) -> list[str]:
    """Those of the destination's files that this run reads."""
    inputs, addresses = _input_addresses(planned), {name: planned.dest.address_of(name) for name in files}
    return [
        name for name, at in addresses.items() if at in inputs or planned.source.owns(at, name, files[name])
    ]


def _clashes(planned: Planned, changes: DestinationChanges, releases: _Releases, is_same: bool) -> list[str]:
    """What only --overwrite may replace."""
    ours = planned.plan.manifest
    others = {name: old for name, old in releases.displaced.items() if not (is_same and name == ours)}
    accounted = {
        *releases.retiring,
        *releases.displaced,
        *releases.staying,
        *_inputs(planned, changes.retire),
    }
    return [
        *(f"{name} is {_unlike(old, planned)}" for name, old in others.items()),
        *(f"{name} already exists" for name in changes.retire if name not in accounted),
    ]


def _lack_of_room(planned: Planned, changes: DestinationChanges) -> Iterator[str]:
    """The old files stay until the new ones are verified, so there must be room for both."""
    needed = planned.plan.size + sum(len(file.data) for file in changes.write)
    needed += sum(companion.file.size for companion in changes.copies)
    for folder in filter(None, (planned.dest, planned.elsewhere)):
        if (free := folder.free_bytes()) is not None and needed > free:
            amounts = f"the release needs {size_text(needed)}, and {size_text(free)} is free"
            yield f"too little disk: {amounts} at {folder.url}"


def _companion_blockers(planned: Planned, copy: list[Companion], retiring: set[str]) -> list[str]:
    dest, ours, blockers = planned.dest, set(planned.plan.names), []
    homes = {posixpath.dirname(file.address) for file in planned.source.files}
    for folder in sorted({posixpath.dirname(companion.name) for companion in copy} - {""}):
        if dest.address_of(folder) in homes:
            blockers.append(f"{folder} is the source's own folder, which is never changed")
        elif f"{folder}/{ENCODER}" in ours and not dest.obstacle(f"{folder}/{ENCODER}"):
            there = {f"{folder}/{name}" for name in dest.child(folder).files() if name.endswith(ARCHIVES)}
            blockers += [
                f"{name} would be taken for part of this tokenizer"
                for name in sorted(there - ours - retiring)
            ]
    return blockers


def _small_files(
    planned: Planned, staying: dict[str, Stat]
) -> tuple[list[SmallFile], list[SmallFile], list[str]]:
    """Those to write, those that lie there already, and warnings."""
    dest, write, keep, warnings = planned.dest, [], [], []
    for file in planned.plan.small:
        there = staying.get(file.name)
        if there and file.role == "placeholder":
            if there.size > _PLACEHOLDER_SIZE and dest.address_of(file.name) not in planned.source.addresses:
                warnings.append(
                    f"{file.name} was already there, and whatever reads it will not see these ranks"
                )
        elif (
            there
            and file.role == "sidecar"
            and there.size == len(file.data)
            and dest.open(file.name).read() == file.data
        ):
            keep.append(file)
        else:
            write.append(file)
    ours = {file.name for file in planned.plan.small}
    if CONFIG in ours and (strangers := [name for name in staying if is_sidecar(name) and name not in ours]):
        warnings.append(f"a loader will also pick up what was already there: {some(strangers)}")
    return write, keep, warnings


def _manifest(dest: Folder, name: str) -> Manifest | None:
    """An unreadable manifest owns nothing, so its files count as foreign."""
    try:
        return read_manifest(dest, name)
    except (RequestError, FileNotFoundError):
        return None


def _owned(release: Manifest) -> set[str]:
    return {file.name for file in release.files if not file.kept}


def _unlike(release: Manifest, planned: Planned) -> str:
    if release.fingerprint == planned.fingerprint:
        return "this release, but files of it have been changed since (`shardflow verify` names them)"
    return f"another release ({release.layout}, tp {release.mesh.tp}), {_provenance(release, planned.source)}"


def _provenance(release: Manifest, source: Source) -> str:
    if release.source.url != source.url:
        return f"made from {release.source.url}"
    before = [(file.name, file.size, file.identity) for file in release.source.files]
    if before != [(file.name, file.size, file.identity) for file in source.files]:
        return "made before the source last changed"
    if release.inputs and [one.files for one in release.inputs] != [one.files for one in all_inputs(source)]:
        roles = either(sorted({each.role for each in release.inputs}))
        return f"made from another version of the {roles} files"
    return "made with other options, sidecars or companions"
