"""The commit protocol: lease, stage, journal, move into place, manifest last.

The journal names the staged files before any is written, and the old and new files before a final name is
touched. So whenever a run dies, the lease's next holder can finish or undo its work.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from shardflow.storage.checksum import checksum_text, crc32
from shardflow.storage.copying import copy_file, holds
from shardflow.storage.errors import ChangedError, DamagedError, LeaseLostError, PermanentError
from shardflow.storage.folder import Folder, Lease, Stat, WritableFolder
from shardflow.storage.journal import Journal, journal_names, read_journal
from shardflow.storage.local import LocalFolder
from shardflow.storage.transfers import StoppedError, within

CLEAN_UP_SECONDS = 10.0
"""For the files, and again for the lease: together less than the grace that usually follows SIGTERM."""

Report = Callable[[str, int, int], None]
"""A step's name, its bytes so far, and its bytes in all."""


class _LostFileError(PermanentError):
    """A verified file is gone or has changed, and there is no other copy to finish the commit with."""


class Publication:
    """One run's exclusive use of a destination."""

    def __init__(
        self,
        dest: WritableFolder,
        lease: Lease,
        elsewhere: WritableFolder | None,
        memory: int,
        report: Report,
    ) -> None:
        self._dest, self.lease, self._elsewhere = dest, lease, elsewhere
        self._memory, self._report = memory, report
        self._undo: Journal | None = None
        self._committing: str | None = None
        self.placed: set[str] = set()
        """The files that the last commit or recovery gave their final names."""
        self.discarded: Sequence[str] = ()
        """The staged files that were given up, and are gone."""
        self.has_journal = False
        """Whether work is left in the destination, for the next run to finish or clear."""
        self.has_lease = True

    def stage(self, names: Sequence[str], read_back: bool = False) -> WritableFolder:
        """A hidden place of this run's own, which goes again unless it is committed. With `read_back`, it
        is one whose files can be read."""
        journal = Journal(list(names), self._elsewhere.url if self._elsewhere else None, read_back=read_back)
        # Whether we may delete and copy is found out now, while it costs nothing.
        self._dest.remove(journal.probe)
        self._undo = journal
        self._record(journal)
        may_upload = self._elsewhere is None and not read_back
        if may_upload and (uploads := self._dest.begin_uploads(names, f"{journal.staging}/{journal.probe}")):
            self._undo = journal = replace(journal, uploads=uploads)
            self._record(journal)
        elif self._dest.remote:
            self._staging(journal).put(journal.probe, probe := b"probe")
            self._place(self._staging(journal), journal.probe, len(probe), checksum_text(crc32(probe)))
            self._dest.remove(journal.probe)
        return self._workshop(journal) or self._staging(journal)

    def commit(self, place: dict[str, tuple[int, str]], retire: dict[str, Stat]) -> None:
        """Give the staged files their final names, in order, once the `retire` files are gone."""
        assert self._undo is not None
        self._committing, self.placed = self._undo.file, set()
        staging = self._workshop(self._undo) or self._staging(self._undo)
        staging.flush(place)
        if not staging.readable:
            _require_checksums(self._dest, staging.files_with(place), place)
        old = {name: (stat.size, stat.identity) for name, stat in retire.items()}
        journal = replace(self._undo, place=place, retire=old)
        self._complete(self._record(replace(journal, state="verified" if journal.elsewhere else "delivered")))

    def resume(self) -> bool:
        """Finish a commit that failed on its way. False where none had got as far as its journal."""
        if self._committing is None:
            return False
        self.lease.check()
        journal = read_journal(self._dest, self._committing)
        if journal is None:
            return bool(self.placed)
        if journal.state != "writing":
            self._complete(journal)
        return journal.state != "writing"

    def recover(self, protected: Collection[str]) -> None:
        """Finish dead runs' work where that is still right, and clear it away where not. The files at the
        `protected` addresses are not removed, whatever an earlier run had in mind.

        A pruning is left to the next sweep, which knows what the other releases still need."""
        for name in journal_names(self._dest.files()):
            journal = read_journal(self._dest, name)
            self.lease.check()
            if journal is None:
                self._dest.remove(name)
            elif journal.state == "pruning":
                continue
            elif self._can_finish(journal, protected):
                self._complete(journal)
            else:
                self._clear(journal)

    def prune(self, retire: dict[str, Stat]) -> None:
        """Remove published files, in order. Their manifests must come first."""
        old = {name: (stat.size, stat.identity) for name, stat in retire.items()}
        journal = Journal([], None, state="pruning", retire=old)
        self._dest.remove(journal.probe)  # if we may not delete, the journal could never go again
        self.finish_pruning(self._record(journal), retire)

    def finish_pruning(self, journal: Journal, names: Collection[str]) -> None:
        """Remove these of the journal's files, and then the journal. Stops at one that has changed."""
        present = self._present(journal)
        for name in filter(present.__contains__, names):
            if present[name] != Stat(*journal.retire[name]):
                raise ChangedError.at(self._dest.url_of(name))
            self._dest.retire(name, present[name], self.lease)
            self._dest.flush()
        self._dest.remove(journal.file)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """A successor clears our files away, so a lost lease is the true cause of whatever failed."""
        try:
            yield
        except Exception:
            try:
                self.lease.check()
            except LeaseLostError as lost:
                raise lost from None
            except OSError:
                pass
            raise

    def abandon(self) -> None:
        if self._undo is not None:
            self._clear(self._undo)
            self.discarded = self._undo.names

    def release_lease(self) -> None:
        self.lease.release()
        self.has_lease = False

    def _record(self, journal: Journal) -> Journal:
        self.has_journal = True
        self.lease.check()
        self._dest.put(journal.file, journal.to_bytes())
        return journal

    def _present(self, journal: Journal) -> dict[str, Stat]:
        return self._dest.files_with([*journal.place, *journal.retire])

    def _staging(self, journal: Journal) -> WritableFolder:
        return self._dest.staging(journal.staging, journal.uploads)

    def _workshop(self, journal: Journal) -> WritableFolder | None:
        """The run's folder outside the destination, if it had one that this run can reach."""
        if self._elsewhere is not None and self._elsewhere.url == journal.elsewhere:
            return self._elsewhere.child(journal.staging)
        if isinstance(journal.elsewhere, str) and os.path.isabs(journal.elsewhere):
            return LocalFolder(journal.elsewhere).child(journal.staging)
        return None

    def _can_finish(self, journal: Journal, protected: Collection[str]) -> bool:
        """Anything may have happened since the crash, so the files are read again."""
        if journal.state == "writing":
            return False
        present = self._present(journal)
        staging = self._workshop(journal) if journal.state == "verified" else self._staging(journal)
        staged = staging.files_with(journal.place) if staging else {}
        # A copy that is pending or has failed shows as an empty file, and will be made again.
        unfinished = {name for name in staged if name in present and not present[name].size}
        placed = present.keys() - unfinished if journal.state == "retired" else set()
        if journal.state != "retired":
            doomed = {self._dest.address_of(name) for name in journal.retire if name in present}
            if journal.strangers(present) or doomed.intersection(protected):
                return False
        return (
            staging is not None
            and all(name in staged or name in placed for name in journal.place)
            and all(
                holds(folder, name, *journal.place[name], self._memory)
                for folder, names in ((self._dest, placed), (staging, staged))
                for name in journal.place
                if name in names
            )
        )

    def _complete(self, journal: Journal) -> None:
        self._undo = None if journal.state == "retired" else journal
        if journal.state == "verified":
            self._deliver(journal)
            journal = self._record(replace(journal, state="delivered"))
        if journal.state == "delivered" and (strangers := journal.strangers(self._present(journal))):
            self.lease.check()
            raise PermanentError(
                f"something else wrote {self._dest.url_of(strangers[0])} while this run was at work"
            )
        if journal.state == "delivered":
            _require_sizes(self._staging(journal), journal, journal.place)
        self._undo = None  # from here on the work is finished by someone, never undone
        try:
            self._finish(journal)
        except _LostFileError as error:
            error.add_note("The release has no manifest. Make it again with --overwrite.")
            raise
        except OSError as error:
            error.add_note(
                "The files are verified, but not all in place. The same command again finishes the job."
            )
            raise
        except Exception:
            raise
        except BaseException:  # Ctrl-C, or a cancelled flow run
            # Half a release is worse than a wait. A second interrupt does stop.
            with contextlib.suppress(OSError):
                if ours := read_journal(self._dest, journal.file):
                    self._finish(ours)
            raise

    def _deliver(self, journal: Journal) -> None:
        """Bring files that were verified elsewhere into the destination's staging folder."""
        staging, workshop = self._staging(journal), self._workshop(journal)
        assert workshop is not None
        done, total = 0, sum(size for size, _ in journal.place.values())

        def sent(size: int) -> None:
            nonlocal done
            done += size
            self._report("upload", done, total)

        there = staging.files_with(journal.place)
        for name, (size, checksum) in journal.place.items():
            # Where the store checks uploads, a file would not exist unless it were whole.
            if name in there and staging.checks_uploads and not journal.read_back:
                sent(size)
                continue
            if name in there:
                staging.remove(name)
            with contextlib.closing(workshop):
                copy_file(workshop.open(name), staging, name, self._memory, sent, checksum, journal.read_back)
        staging.flush(journal.place)

    def _finish(self, journal: Journal) -> None:
        """Safe to repeat from any point: a name that has left the staging folder holds the new file."""
        staging = self._staging(journal)
        if journal.state == "delivered":
            for name in filter(self._present(journal).__contains__, journal.retire):
                self._dest.retire(name, Stat(*journal.retire[name]), self.lease)
                self._dest.flush()
            journal = self._record(replace(journal, state="retired"))
        staged, (*files, manifest) = staging.files_with(journal.place), journal.place
        done, total = 0, sum(size for size, _ in journal.place.values())
        for name, (size, checksum) in journal.place.items():
            if name == manifest:
                self._dest.flush()  # the manifest must not reach the disk before the files that it lists
                _require_sizes(self._dest, journal, files if name in staged else journal.place)
            if name in staged:
                self._place(staging, name, size, checksum)
            done += size
            if self._dest.remote:
                self._report("publish", done, total)
        self._dest.flush()
        self.placed.update(journal.place)
        self._clear(journal)

    def _place(self, staging: WritableFolder, name: str, size: int, checksum: str) -> None:
        """A store may call a copy done that is not. So the staged file stays until the final one is seen."""
        self._dest.take(staging, name, checksum, self.lease)
        found = None
        with contextlib.suppress(FileNotFoundError), contextlib.closing(self._dest):
            found = self._dest.open(name)
        if found is None or found.size != size:
            if found is not None:
                self._dest.retire(name, Stat(found.size, found.identity), self.lease)
            raise OSError(_wrong_size(self._dest.url_of(name), size, found.size if found else None))
        staging.drop_taken(name)

    def _clear(self, journal: Journal) -> None:
        """The journal goes last, so that whatever fails here is tried again by the next run."""
        for folder in filter(None, (self._workshop(journal), self._staging(journal))):
            folder.drop_unfinished([*journal.names, journal.probe])
            folder.destroy()
        if journal.state == "retired" and not journal.uploads:  # the store's copies
            self.lease.check()
            self._dest.drop_unfinished(journal.place, self.lease)
        else:  # uploads that were begun, and whose ids never reached the journal
            self._dest.drop_unfinished(journal.names, self.lease, only_empty=True)
        if journal.state == "writing":
            self._dest.remove(journal.probe)
        self._dest.remove(journal.file)
        self.has_journal = False


def _require_sizes(folder: Folder, journal: Journal, names: Collection[str]) -> None:
    """These files must lie in the folder, each with the size at which it was verified."""
    sizes = {name: stat.size for name, stat in folder.files_with(names).items()}
    for name in names:
        if sizes.get(name) != (size := journal.place[name][0]):
            raise _LostFileError(_wrong_size(folder.url_of(name), size, sizes.get(name)))


def _require_checksums(dest: Folder, staged: dict[str, Stat], place: dict[str, tuple[int, str]]) -> None:
    for name, verified in place.items():
        if staged.get(name) != Stat(*verified):
            raise DamagedError(f"the parts that the store lists for {dest.url_of(name)} do not add up to it")


def _wrong_size(url: str, size: int, found: int | None) -> str:
    return f"{url} should have {size:,} bytes, but {'is missing' if found is None else f'has {found:,}'}"


@contextlib.contextmanager
def publishing(
    dest: WritableFolder,
    waiting: Callable[[str], None],
    protected: Collection[str] = (),
    elsewhere: WritableFolder | None = None,
    memory: int = 64 << 20,
    report: Report = lambda step, done, total: None,
) -> Iterator[Publication]:
    """Hold the destination's lease, with any earlier run's remains settled."""
    lease = dest.lease(waiting)
    publication = Publication(dest, lease, elsewhere, memory, report)
    try:
        publication.recover(protected)
        yield publication
    finally:
        # A failure here must not hide the run's own; the journal lets the next run clean up.
        for clean_up in (publication.abandon, publication.release_lease):
            with contextlib.suppress(OSError, StoppedError), within(CLEAN_UP_SECONDS):
                clean_up()
