"""The releases in a sweep's destination, and which of them count for `keep`."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from shardflow.errors import RequestError
from shardflow.operations.sweeping.assessment import Assessment, manifests_of
from shardflow.operations.sweeping.finding import Checkpoint
from shardflow.operations.sweeping.retention import Step
from shardflow.operations.sweeping.steps import Position, position, release_position
from shardflow.operations.sweeping.trees import Trees
from shardflow.schema.manifest import manifest_names
from shardflow.storage.folder import each_file
from shardflow.storage.journal import journal_names

Assess = Callable[[str, str, Checkpoint | None], Assessment]


@dataclass(frozen=True)
class Foreign:
    """A release at a step that is neither counted nor pruned."""

    path: str
    position: Position
    why: str


@dataclass(frozen=True)
class RunReleases:
    own: list[Step] = field(default_factory=list)
    foreign: list[Foreign] = field(default_factory=list)


class Releases:
    """Each is assessed at most once."""

    def __init__(self, trees: Trees, assess: Assess) -> None:
        self._trees, self._assess = trees, assess
        self._assessed: dict[tuple[str, str], Assessment] = {}
        self._checkpoints = {
            (checkpoint.dest, manifest): checkpoint
            for checkpoint in trees.search.checkpoints
            for manifest in manifests_of(checkpoint.name, trees.request.recipe)
        }

    def assess(self, folder: str, manifest: str) -> Assessment:
        """Raises RequestError for a manifest that is not valid."""
        if (key := (folder, manifest)) not in self._assessed:
            self._assessed[key] = self._assess(folder, manifest, self._checkpoints.get(key))
        return self._assessed[key]

    def by_run(self, only: Collection[str] | None = None) -> dict[str, RunReleases]:
        """Without those that have no step, or that the glob leaves out."""
        manifests = [
            (folder, name, place)
            for folder, files in self._trees.published.folders.items()
            for name in manifest_names(files)
            if (place := release_position(folder, name)).step is not None
            and (only is None or place.run in only)
        ]
        runs: dict[str, RunReleases] = defaultdict(RunReleases)
        for found in each_file(self._trees.dest, lambda each: self._classify(*each), manifests):
            if isinstance(found, Step):
                runs[found.position.run].own.append(found)
            elif found:
                runs[found.position.run].foreign.append(found)
        return dict(runs)

    def _classify(self, folder: str, manifest: str, place: Position) -> Step | Foreign | None:
        path = posixpath.join(folder, manifest)
        try:
            release = self.assess(folder, manifest)
        except RequestError:
            return Foreign(path, place, "with a manifest that cannot be used")
        if not release.matches_glob:
            return None
        if not (name := release.checkpoint_name):
            return Foreign(path, place, "from another source, or under another name")
        if release.other_recipe:
            return Foreign(path, place, release.other_recipe)
        place = position(posixpath.join(folder, name))
        is_complete = release.is_whole and not journal_names(self._trees.published.folders[folder])
        step = Step(folder, name, place, release.saved, release.created, manifest, is_complete)
        return None if place.step is None else step
