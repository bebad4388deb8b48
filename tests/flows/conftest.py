import secrets

import pytest

from benchmarks.servers import free_port, serving
from tests.flows.server import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One for all tests, started as `serve` starts its own. Flows called in this process go to it too."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, PREFECT_HOME, temporary_settings

    from shardflow.flows.local_server import server_command

    home, port = tmp_path_factory.mktemp("prefect"), free_port()
    server = Server(home, port)
    environment = server.environment | {
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.5",
    }
    with (
        serving(server_command(port), f"{server.api}/health", home / "log", environment),
        temporary_settings({PREFECT_API_URL: server.api, PREFECT_HOME: home}),
    ):
        yield server
        APILogWorker.drain_all()
        EventsWorker.drain_all()


@pytest.fixture(scope="module")
def served(server):
    with server.serving():
        yield server


@pytest.fixture
def block(server):
    """Saves a Secret block, and gives its name as a parameter takes it."""
    from prefect.blocks.system import Secret

    def save(value):
        Secret(value=value).save(name := f"storage-{secrets.token_hex(4)}")
        return f"secret/{name}"

    return save
