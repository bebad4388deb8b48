"""`shardflow serve`: register the deployments, and run what is asked of them until stopped."""

import asyncio
import contextlib
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator

from prefect import get_client
from prefect.client.schemas.responses import DeploymentResponse
from prefect.runner import Runner
from prefect.settings import get_current_settings

from shardflow.errors import RequestError, StorageError
from shardflow.flows.catalogue import DEPLOYMENTS
from shardflow.flows.local_server import local_server
from shardflow.flows.registration import Registration
from shardflow.flows.schedules import FlowPlan
from shardflow.storage.urls import public_url, scrub
from shardflow.tasks.progress import SERVER_TROUBLE
from shardflow.wording import count

DEFAULT_PORT = 4200


def serve(port: int | None, plans: dict[str, FlowPlan], limit: int, say: Callable[[str], None]) -> None:
    with contextlib.ExitStack() as running:
        server, configured = None, get_current_settings().api.url
        if not configured:
            say("Starting a Prefect server…")
            server = running.enter_context(local_server(port or DEFAULT_PORT))
        elif port is not None:
            raise RequestError("--port is for a server of our own, but PREFECT_API_URL names another")
        settings = get_current_settings()
        api = public_url(settings.api.url or "")
        client = running.enter_context(get_client(sync_client=True))
        if (trouble := client.api_healthcheck()) is not None:
            advice = "Start it, or unset PREFECT_API_URL to get a server of our own."
            raise StorageError(f"cannot reach {api}: {scrub(str(trouble))}", advice=advice)
        # Our own server can be asked often. Another's is shared, and gets Prefect's usual pace.
        runner = Runner(
            "shardflow", limit=limit, query_seconds=1 if server else None, pause_on_shutdown=False
        )
        registrations = [
            Registration(client, flow, name, plans.get(flow.name, FlowPlan())) for flow, name in DEPLOYMENTS
        ]
        deployments = {}
        for registration in registrations:
            deployments[registration.full_name] = registration.apply(runner)
            running.callback(_pause, registration)
        say("\n".join(_banner(deployments, api, public_url(settings.ui_url or api), server is not None)))
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(_run(runner, server))


def _pause(registration: Registration) -> None:
    with contextlib.suppress(*SERVER_TROUBLE):  # the server's end may be the reason for ours
        registration.pause()


def _banner(deployments: dict[str, DeploymentResponse], api: str, ui: str, ours: bool) -> list[str]:
    lines = [f"Serving shardflow. The Prefect UI is at {ui}"]
    for name, deployment in deployments.items():
        active = sum(schedule.active for schedule in deployment.schedules)
        facts = [count(active, "schedule")] if active else []
        facts += ["paused in the UI"] if deployment.paused else []
        lines.append(f"  {name:<19}{', '.join(facts)}".rstrip())
    lines += ["To start a run from another shell:", *([f"  export PREFECT_API_URL={api}"] if ours else [])]
    return [
        *lines,
        "  prefect deployment run convert/on-demand -p source=… -p dest=… -p tp=4 --watch",
        "Ctrl-C stops it.",
    ]


async def _run(runner: Runner, server: subprocess.Popen[bytes] | None) -> None:
    """The first Ctrl-C cancels the runs and waits for them to clean up. The second does not wait."""
    interrupted, serving = asyncio.Event(), asyncio.ensure_future(runner.start())
    with _shielding_runs_from_sigint(lambda: serving.cancel() if interrupted.is_set() else interrupted.set()):
        try:
            while not serving.done():
                if server is not None and server.poll() is not None:
                    raise StorageError(
                        "the Prefect server has stopped", advice="Its log is in Prefect's home."
                    )
                if interrupted.is_set() and runner.started and not runner.stopping:
                    runner.handle_sigterm()
                await asyncio.wait([serving], timeout=0.2)
            if not serving.cancelled():
                serving.result()
        finally:
            serving.cancel()
            await asyncio.wait([serving])


@contextlib.contextmanager
def _shielding_runs_from_sigint(handle: Callable[[], object]) -> Iterator[None]:
    """A terminal signals the runs too, which would then be stopped twice, the second time in mid clean-up.

    They inherit this thread's mask, so the signal is blocked here and left to an idle thread to receive."""
    over = threading.Event()
    threading.Thread(target=over.wait, daemon=True).start()
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, handle)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        over.set()
