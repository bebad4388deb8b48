"""What `serve` makes of its flags and files, and what it refuses before it starts anything."""

import socket
from datetime import timedelta
from pathlib import Path

import pytest

import shardflow
from benchmarks.servers import free_port
from shardflow.flows.schedules import plan_schedules
from tests.flows.server import Server

ROOTS = ["sweep.source=/a", "sweep.dest=/b"]


def test_the_example_file_with_a_flag_on_top():
    example = Path(__file__).parents[2] / "deployments" / "schedules.yaml"
    plans = plan_schedules(str(example), {}, ["sweep.tp=8", "sweep.drop=a*", "sweep.min-age=5m"], None)
    (sweep,), (audit,) = plans["sweep"].schedules, plans["audit"].schedules
    assert sweep.schedule.interval == timedelta(minutes=10)
    assert [sweep.parameters[name] for name in ("tp", "latest", "drop", "min_age")] == [8, 2, ["a*"], 300]
    assert (audit.schedule.cron, audit.schedule.timezone) == ("0 3 * * 0", "Europe/Berlin")
    assert (plans["sweep"].shared, plans["audit"].shared) == (sweep.parameters, audit.parameters)
    assert plans["sweep"].named == {"tp": 8, "drop": ["a*"], "min_age": 300}


def test_one_schedules_parameters_do_not_leak_into_anothers(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "sweep:\n- {rrule: FREQ=DAILY, parameters: {source: /a, dest: /b, tp: 4, overwrite: yes}}\n"
        "- {interval: 60, parameters: {source: /a, dest: /c}}\n"
    )
    plan = plan_schedules(str(tmp_path / "s.yaml"), {}, [], None)["sweep"]
    assert plan.schedules[0].parameters["overwrite"] is True
    assert plan.shared == {"source": "/a"}


@pytest.mark.parametrize(
    ("when", "flags", "message"),
    [
        ("often", ROOTS, "cron: Invalid cron string"),
        ("0s", ROOTS, "interval: expected seconds"),
        ("10m", [*ROOTS, "sweep.lastest=2"], "did you mean latest?"),
        ("10m", [*ROOTS, "sweep.latest=0"], "latest: expected a number from 1 up"),
        ("10m", [*ROOTS, "sweep.latest="], "is given no value for latest"),
        ("10m", [*ROOTS, "sweep.tp=four"], "tp: expected a valid integer"),
        ("10m", [*ROOTS, "sweep.dest_credentials=hunter2"], "expected a block's name"),
        ("10m", ["sweep.dest=/b", "sweep.source=s3://key:hunter2@bucket/a"], "no password or query"),
        (None, ["source=hunter2"], "expected sweep.NAME=VALUE or audit.NAME=VALUE"),
        (None, ["audit.memory=lots"], "memory: expected a size"),
    ],
)
def test_a_bad_schedule_is_refused_at_the_start(when, flags, message):
    with pytest.raises(shardflow.RequestError) as refusal:
        plan_schedules(None, {"sweep": when}, flags, None)
    assert message in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_a_dead_server_and_a_taken_port_are_clear_errors(tmp_path):
    server = Server(tmp_path, free_port())
    assert f"cannot reach {server.api}" in server.python("-m", "shardflow.cli", "serve", code=3).stderr
    del server.environment["PREFECT_API_URL"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            f"cannot listen on port {port}"
            in server.python("-m", "shardflow.cli", "serve", "--port", port, code=2).stderr
        )
