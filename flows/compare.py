"""The compare flow. Like the command, it fails on any difference."""

from typing import Any

from shardflow.errors import VerificationError
from shardflow.flows import form
from shardflow.flows.definition import service_flow
from shardflow.flows.ending import Failure, completed, ending_in_a_state
from shardflow.flows.parameters import fields_of, short_name
from shardflow.schema.results import Comparison
from shardflow.schema.summaries import comparison_details
from shardflow.tasks import operations
from shardflow.tasks.progress import FlowProgress
from shardflow.tasks.reports import comparison_report
from shardflow.tasks.running import Handle


@service_flow("compare", lambda: f"{short_name('a')} vs {short_name('b')}")
@ending_in_a_state
@form.with_options(
    form.required_url("a", "Checkpoint A", "In any format, layout and mesh."),
    form.required_url("b", "Checkpoint B", "The other checkpoint, and the reference for relative figures."),
    form.field("atol", "Absolute tolerance", "With both tolerances empty, bytes are compared.", form.NUMBER),
    form.field("rtol", "Relative tolerance", "A share of B's value, added to the absolute one.", form.NUMBER),
    form.field("a_credentials", "Credentials for A", form.BLOCK),
    form.field("b_credentials", "Credentials for B", "Another block, if B needs one. Empty uses A's."),
)
def compare(parameters: dict[str, Any]) -> Comparison:
    """Compare two checkpoints: keys, dtypes, shapes and bytes. The run fails if they differ."""
    options = fields_of(parameters)
    a, b, atol, rtol = (options.pop(name, None) for name in ("a", "b", "atol", "rtol"))
    with FlowProgress() as progress:
        result = operations.compare(a, b, atol, rtol, Handle(options), progress).record
    report = comparison_report(result)
    if not result.equal:
        raise Failure(VerificationError(report.title, advice=comparison_details(result)), report)
    return completed(result, report)
