"""Making sure of the releases that stay, before older ones go for their sake."""

import contextlib
import posixpath
from collections.abc import Iterable

from shardflow.errors import RequestError
from shardflow.operations.sweeping.retention import RunPlan, Step
from shardflow.operations.sweeping.trees import Trees
from shardflow.schema.manifest import read_manifest
from shardflow.storage.copying import holds
from shardflow.storage.folder import Stat


class KeptReleases:
    def __init__(self, trees: Trees) -> None:
        self._trees = trees
        self._files: dict[str, dict[str, Stat]] = {}
        """Of each release that was found sound, by its path."""
        self._read: set[str] = set()
        """Those of them that were read in full."""
        self.addresses: set[str] = set()
        """Of their files. A link among them may lead into an older release."""

    def first_damaged(self, plan: RunPlan) -> Step | None:
        """The oldest kept step takes the place of those that go, so all its bytes are read."""
        for kept in plan.replacements:
            for group in kept:
                for step in group:
                    if not self._is_sound(step, read_all=group is kept[-1]):
                        return step
        return None

    def first_changed(self, steps: Iterable[Step]) -> Step | None:
        """Since it was found sound."""
        for step in steps:
            files = self._files[step.path]
            if not files.items() <= self._trees.dest.child(step.folder).files_with(files).items():
                return step
        return None

    def _is_sound(self, step: Step, read_all: bool) -> bool:
        if step.path in (self._read if read_all else self._files):
            return True
        home = self._trees.dest.child(step.folder)
        with contextlib.suppress(OSError, RequestError), contextlib.closing(home):
            listed, memory = self._trees.published_below(step.folder), self._trees.request.recipe.memory
            files = {step.manifest: listed[step.path]}
            for file in read_manifest(home, step.manifest).files:
                self.addresses.add(home.address_of(file.name))
                if (stat := listed.get(posixpath.join(step.folder, file.name))) is None:
                    return False
                files[file.name] = stat
                is_edited = (stat.modified or 0) > (listed[step.path].modified or 0)
                if (read_all or is_edited) and not holds(
                    home, file.name, file.size, file.checksum or "", memory
                ):
                    return False
            self._files[step.path] = files
            self._read.update([step.path] if read_all else [])
            return True
        return False
