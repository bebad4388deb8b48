"""serve."""

from typing import Annotated

import typer

from shardflow.cli.options import Debug
from shardflow.cli.outcome import reporting_failure

_WHEN = "a cron line, an interval such as 10m, or an RRule."


def serve(
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="N", help="For the local server. Default: 4200.")
    ] = None,
    sweep: Annotated[str | None, typer.Option(metavar="WHEN", help=f"Schedule the sweep: {_WHEN}")] = None,
    audit: Annotated[str | None, typer.Option(metavar="WHEN", help=f"Schedule the audit: {_WHEN}")] = None,
    param: Annotated[
        list[str] | None,
        typer.Option("--param", "-p", metavar="FLOW.NAME=VALUE", help="Such as sweep.tp=4. Repeatable."),
    ] = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="The schedules' time zone. Default: UTC.")
    ] = None,
    schedules: Annotated[
        str | None, typer.Option(metavar="FILE", help="YAML or JSON with schedules and their parameters.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many flow runs at a time.")] = 4,
    debug: Debug = False,
) -> None:
    """Serve the deployments, on the server at PREFECT_API_URL or on a local one with its UI."""
    with reporting_failure(False, debug):
        from shardflow.cli.flow_run import set_prefect_defaults

        set_prefect_defaults()
        from shardflow.flows import serving
        from shardflow.flows.schedules import plan_schedules

        plans = plan_schedules(schedules, {"sweep": sweep, "audit": audit}, param or (), timezone)
        serving.serve(port, plans, limit, lambda text: print(text, flush=True))
