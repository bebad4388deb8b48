"""Comparing files that already exist with a source, by reading them window by window."""

import threading
from collections.abc import Callable, Sequence

from shardflow.errors import VerificationError
from shardflow.mapping.keymap import KeyMap
from shardflow.progress import Progress, Silent
from shardflow.runtime.backends import choose_backend
from shardflow.runtime.budget import Reads, WriteBudget, for_disk
from shardflow.runtime.windows import Window
from shardflow.runtime.workers import run_workers
from shardflow.runtime.workspace import Backend
from shardflow.schema.checksums import checksum_problems, presence_problems
from shardflow.schema.manifest import FileRecord, Findings
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.storage.checksum import mismatch
from shardflow.storage.folder import File, Folder, each_file, read_ranges
from shardflow.verifier.cost import checking_expansion
from shardflow.verifier.release_check import ReleaseCheck
from shardflow.wording import Problem


def check_published(
    folder: Folder,
    records: Sequence[FileRecord],
    source: Source,
    keymap: KeyMap,
    recipe: Recipe,
    progress: Progress,
) -> Findings:
    """Raises VerificationError unless every byte of every file is accounted for."""

    def reject(problems: Sequence[Problem]) -> None:
        if problems:
            raise VerificationError(f"the output does not match {source.url}", problems)

    weights = {record.name: record for record in records if record.role == "weights"}
    others = [record for record in records if record.role != "weights"]
    missing = presence_problems(folder.files_with(weights), list(weights.values()), sizes=False)
    reject([*checksum_problems(folder, others, recipe.memory, Silent()), *missing])
    files = dict(zip(weights, each_file(folder, folder.open, list(weights)), strict=True))
    total, ranks = (
        sum(file.size for file in files.values()),
        len({record.rank for record in weights.values()}),
    )
    reads = Reads.of([*source.all_files, *files.values()])
    budget = for_disk(recipe.memory, ranks, checking_expansion(keymap, ranks), reads)
    backend = choose_backend(recipe.device, keymap.computes)

    def report(done: int) -> None:
        progress.advance("verify", done, total)

    with source.pinned():
        check = ReleaseCheck(
            source, keymap, folder, lambda name: files.get(name) or folder.open(name), records
        )
        check.check_source(recipe.memory, backend)
        _show_windows(check, list(files.values()), budget, backend, report)
        findings = check.close(recipe, backend, lambda: report(total))
    faults = (mismatch(name, weights[name].checksum or "", crc) for name, crc in check.crcs().items())
    reject(list(filter(None, faults)))
    return findings


def _show_windows(
    check: ReleaseCheck,
    files: Sequence[File],
    budget: WriteBudget,
    backend: Backend,
    report: Callable[[int], None],
) -> None:
    """The same window of several ranks' files at a time, so that one read of the source serves them all."""
    groups = [files[first : first + budget.files] for first in range(0, len(files), budget.files)]
    units = (
        ([file for file in group if start < file.size], start)
        for group in groups
        for start in range(0, max(file.size for file in group), budget.window)
    )

    def make_worker(stop: threading.Event) -> Callable[[tuple[list[File], int]], int]:
        workspace = backend.workspace(budget.share)
        buffers = workspace.buffer(budget.files * budget.window).reshape(budget.files, -1)

        def show(unit: tuple[list[File], int]) -> int:
            group, start = unit
            held = zip(group, buffers, strict=False)
            windows = [Window(file.name, start, buffer[: file.size - start]) for file, buffer in held]
            read_ranges((file, start, window.data) for file, window in zip(group, windows, strict=True))
            windows_check = check.begin(windows)
            maps = {check.files[file.name].map for file in group}
            for step in budget.steps(
                start, max(each.stop for each in windows), [each.starts for each in maps]
            ):
                with workspace.step():
                    windows_check.check_values(workspace, *step, None)
            windows_check.seal()
            return sum(len(window.data) for window in windows)

        return show

    run_workers(budget.share.workers, units, make_worker, report, backend)
