"""A sweep's source and destination, as their listings show them."""

import bisect
import functools
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardflow.errors import RequestError
from shardflow.operations.sweeping.finding import Checkpoint, SearchResult, find_checkpoints
from shardflow.operations.sweeping.request import SweepRequest
from shardflow.operations.sweeping.steps import position
from shardflow.schema.recipe import Recipe
from shardflow.storage.folder import Folder, Stat, Tree, WritableFolder
from shardflow.storage.locate import locate, locate_folder, locate_writable, options_for


@dataclass(frozen=True)
class Trees:
    request: SweepRequest
    source: Folder
    dest: WritableFolder
    saved: Tree
    """The source's, without the destination if that lies inside."""
    published: Tree
    search: SearchResult

    def urls(self, checkpoint: Checkpoint) -> tuple[str, str]:
        return self.source.url_of(checkpoint.path).rstrip("/"), self.dest.url_of(checkpoint.dest).rstrip("/")

    def relisted(self) -> "Trees":
        """With the destination as it is now."""
        return replace(self, published=self.dest.tree())

    def saved_below(self, folder: str) -> dict[str, Stat]:
        return _below(self.saved, self._source_folders, folder)

    def state_file(self, checkpoint: Checkpoint, name: str) -> Stat | None:
        """A manifest names it as seen from the checkpoint's folder, or from the trainer's around that."""
        for start in (checkpoint.folder, posixpath.dirname(checkpoint.folder)):
            folder, last = posixpath.split(posixpath.join(start, name))
            if stat := self.saved.folders.get(folder, {}).get(last):
                return stat
        return None

    def published_below(self, folder: str) -> dict[str, Stat]:
        return _below(self.published, self._dest_folders, folder)

    @functools.cached_property
    def _source_folders(self) -> list[str]:
        return sorted(self.saved.folders)

    @functools.cached_property
    def _dest_folders(self) -> list[str]:
        return sorted(self.published.folders)


def list_trees(request: SweepRequest) -> Trees:
    recipe = request.recipe
    source = locate_folder(recipe.source, recipe.source_option)
    dest = locate_writable(recipe.dest or "", recipe.dest_option)
    saved = _without_output(source, dest)
    root_has_step = position(f"{posixpath.basename(source.url)}/model").step is not None
    search = find_checkpoints(saved, root_has_step, recipe.training_state)
    return Trees(request, source, dest, saved, dest.tree(), search)


def address_prefix(folder: Folder) -> str:
    return folder.address_of("").rstrip("/") + "/"


def named_files(urls: Iterable[str], recipe: Recipe) -> dict[str, Stat]:
    """By address, the files that options of the recipe name, or that lie in a folder which they name."""
    found: dict[str, Stat] = {}
    for url in urls:
        options = options_for(url, recipe.source, recipe.source_option)
        folder, name = locate(url, options or options_for(url, recipe.dest or "", recipe.dest_option))
        if name is None:
            found |= {folder.address_of(each): stat for each, stat in folder.files().items()}
        else:
            file = folder.open(name)
            found[file.address] = Stat(file.size, file.identity)
            folder.close()
    return found


def _without_output(source: Folder, dest: Folder) -> Tree:
    root, output, tree = address_prefix(source), address_prefix(dest), source.tree()
    if root == output:
        raise RequestError("a sweep cannot publish into its own source", advice="A folder inside it will do.")

    def foreign(path: str) -> bool:
        return not output.startswith(root) or not f"{root}{path}/".startswith(output)

    folders = {path: files for path, files in tree.folders.items() if foreign(path)}
    return Tree(folders, {path: why for path, why in tree.unreadable.items() if foreign(path)})


def _below(tree: Tree, ordered: list[str], folder: str) -> dict[str, Stat]:
    """By path from the root, the files of a folder and of all folders inside."""
    prefix = f"{folder}/" if folder else ""
    first, last = (bisect.bisect_left(ordered, prefix + end) for end in ("", "\U0010ffff"))
    return {
        posixpath.join(path, name): stat
        for path in (folder, *ordered[first:last])
        for name, stat in tree.folders.get(path, {}).items()
    }
