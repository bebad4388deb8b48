"""The tasks of the sweep, the comparison and the audit."""

from typing import Any

from shardflow.operations.auditing import audit_releases
from shardflow.operations.sweeping.backlog import Backlog
from shardflow.operations.sweeping.pruning import Pruning, finish_prunings, prune_releases
from shardflow.operations.sweeping.request import SweepRequest
from shardflow.progress import Progress
from shardflow.schema.recipe import Recipe
from shardflow.schema.results import Audit, Comparison
from shardflow.tasks.form_words import keep_as_written
from shardflow.tasks.running import Handle, as_task


@as_task
def find(request: Handle[SweepRequest]) -> Backlog:
    """List both trees, and tell the finished checkpoints that are not yet published."""
    backlog = Backlog(request.record)
    search = backlog.search
    keep_as_written([*(each.path for each in search.checkpoints), *search.problems, *search.passed_over])
    return backlog


@as_task
def finish_pruning(backlog: Backlog) -> Handle[Pruning]:
    """Remove the rest of each release that an earlier sweep had begun to prune."""
    return Handle(finish_prunings(backlog.trees))


@as_task
def prune(backlog: Backlog) -> Handle[Pruning]:
    """Remove each release of which its training run has `keep` newer, complete ones."""
    return Handle(prune_releases(backlog))


@as_task
def compare(
    a: str, b: str, atol: Any, rtol: Any, options: Handle[dict[str, Any]], progress: Progress
) -> Handle[Comparison]:
    """Read both checkpoints side by side."""
    from shardflow.operations.comparing.findings import compare_sources

    result = compare_sources(a, b, atol, rtol, options.record, progress)
    keep_as_written([*result.only_in_a, *result.only_in_b, *(each.key for each in result.mismatches)])
    return Handle(result)


@as_task
def audit(request: Handle[Recipe], progress: Progress) -> Handle[Audit]:
    """Check the size and checksum of every file that a manifest lists."""
    result = audit_releases(request.record, progress)
    keep_as_written([*result.unlisted, *(each.manifest for each in result.releases)])
    return Handle(result)
