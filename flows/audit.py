"""The audit flow."""

from typing import Any

from shardflow.errors import VerificationError
from shardflow.flows import form
from shardflow.flows.definition import service_flow
from shardflow.flows.ending import Failure, completed, ending_in_a_state
from shardflow.flows.parameters import audit_of, short_name
from shardflow.schema.results import Audit
from shardflow.tasks import operations
from shardflow.tasks.progress import FlowProgress
from shardflow.tasks.reports import audit_report
from shardflow.tasks.running import Handle


@service_flow("audit", lambda: f"audit {short_name('prefix')}")
@ending_in_a_state
@form.with_options(
    form.required_url("prefix", "Prefix", "Every release below this folder is checked."),
    form.field("credentials", "Credentials", form.BLOCK),
)
def audit(parameters: dict[str, Any]) -> Audit:
    """Check every release below a prefix against its manifest. Fails if a file is missing or rotten."""
    with FlowProgress() as progress:
        result = operations.audit(Handle(audit_of(parameters)), progress).record
    report = audit_report(result)
    if faults := [f"{each.manifest}: {fault}" for each in result.releases for fault in each.problems]:
        advice = "To repair a release, run its conversion again with overwrite."
        raise Failure(VerificationError(report.title, faults, advice), report)
    return completed(result, report)
