"""What users save in the UI outlasts a restart of `serve`. The requests here are the UI's own."""

import pytest
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.runner import Runner

import shardflow
from shardflow.flows.registration import Registration
from shardflow.flows.schedules import plan_schedules
from shardflow.flows.sweep import sweep
from tests.flows.server import eventually

PATHS = ["sweep.source=/a", "sweep.dest=/b"]
YEARLY = {"cron": "0 0 1 1 *", "timezone": "UTC"}


class Sweep:
    """The deployment `sweep/scheduled`."""

    def __init__(self, server):
        self.server = server

    def read(self):
        return self.server.call("GET", "deployments/name/sweep/scheduled")

    def save(self, **fields):
        self.server.call("PATCH", f"deployments/{self.read()['id']}", **fields)

    def schedules(self):
        return {schedule["slug"]: schedule for schedule in self.read()["schedules"]}

    def save_schedule(self, slug, **fields):
        path = f"deployments/{self.read()['id']}/schedules/{self.schedules()[slug]['id']}"
        self.server.call("PATCH", path, **fields)

    def add_schedule(self, **fields):
        with get_client(sync_client=True) as client:
            client.request("POST", f"/deployments/{self.read()['id']}/schedules", json=[fields])

    def start(self, *flags, when=None, file=None, then_stop=False):
        """What `serve` does to it, without the seconds that a process takes."""
        plan = plan_schedules(file, {"sweep": when}, flags, None)["sweep"]
        with get_client(sync_client=True) as client:
            registration = Registration(client, sweep, "scheduled", plan)
            registration.apply(Runner())
            if then_stop:
                registration.pause()
        return self.read()

    def forget(self):
        for found in self.server.query("deployments", flows={"name": {"any_": ["sweep"]}}):
            self.server.call("DELETE", f"deployments/{found['id']}")


@pytest.fixture
def deployment(server):
    (deployment := Sweep(server)).forget()
    yield deployment
    deployment.forget()


def test_a_sweep_that_was_set_up_in_the_ui_goes_on_after_a_restart(server, deployment, cosmos, out):
    saved = {
        "parameters": {"source": str(cosmos.parent), "dest": str(out), "tp": 2, "latest": None},
        "description": "Ours.",
        "tags": ["team"],
        "concurrency_options": {"collision_strategy": "CANCEL_NEW", "grace_period_seconds": None},
        "job_variables": {"env": {"A": "b"}},
        "enforce_parameter_schema": True,
    }
    deployment.start(then_stop=True)
    deployment.save(**saved, concurrency_limit=1)
    deployment.add_schedule(schedule=YEARLY, parameters={"tp": 4}, active=False, slug="yearly")
    deployment.add_schedule(schedule={"interval": 5}, parameters={"min_age": 0})
    before = deployment.schedules()
    with server.serving():
        after = deployment.read()
        assert {field: after[field] for field in saved} == saved
        assert (after["paused"], after["global_concurrency_limit"]["limit"]) == (False, 1)
        assert deployment.schedules() == before
        eventually(lambda: list(out.rglob("*.shardflow.json")))
    assert len(list(out.rglob("*_mp_*.pt"))) == 2


def test_a_users_pause_outlasts_a_restart_and_a_crash_but_our_own_does_not(deployment):
    assert deployment.start(then_stop=True)["paused"] is True
    assert deployment.start()["paused"] is False
    deployment.save(paused=True)
    deployment.start(then_stop=True)
    assert deployment.start()["paused"] is True


def test_a_flag_wins_only_for_what_it_names_and_while_it_is_given(deployment):
    deployment.start()
    deployment.save(parameters=(saved := {"source": "/a", "dest": "/b", "tp": 2}))
    flagged = deployment.start("sweep.tp=4", "sweep.overwrite=true")["parameters"]
    assert flagged == saved | {"tp": 4, "overwrite": True}
    assert deployment.start()["parameters"] == saved


@pytest.mark.parametrize("is_made", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    "change",
    [(Runner, "add_deployment"), (SyncPrefectClient, "update_deployment_schedule")],
    ids=lambda c: c[1],
)
def test_a_start_that_is_killed_loses_nothing(deployment, monkeypatch, change, is_made):
    saved, make = {"source": "/a", "dest": "/b", "tp": 2}, getattr(*change)
    deployment.start(*PATHS, when=YEARLY["cron"])
    deployment.save(parameters=saved)
    deployment.save_schedule("serve-1", parameters=saved)
    deployment.start("sweep.tp=4", when=YEARLY["cron"])

    def killed(*arguments, **keywords):
        if is_made:
            make(*arguments, **keywords)
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(*change, killed)
        with pytest.raises(SystemExit):
            deployment.start("sweep.tp=8", when=YEARLY["cron"])
    after = deployment.start(when=YEARLY["cron"])
    assert (after["parameters"], after["schedules"][0]["parameters"]) == (saved, saved)


def test_saving_the_form_keeps_all_that_it_showed(deployment):
    deployment.save(parameters=deployment.start(*PATHS)["parameters"] | {"tp": 2})
    assert deployment.start()["parameters"] == {"source": "/a", "dest": "/b", "tp": 2}


def test_a_files_schedules_do_not_redirect_those_of_the_ui(deployment, tmp_path):
    entry = "- {cron: 0 0 1 1 *, parameters: {source: /c, dest: /d, latest: 1}}\n"
    (tmp_path / "s.yaml").write_text("sweep:\n" + entry * 30)
    deployment.start()
    deployment.save(parameters=(saved := {"source": "/a", "dest": "/b"}))
    assert deployment.start(file=str(tmp_path / "s.yaml"))["parameters"] == saved | {"latest": 1}
    assert len(deployment.schedules()) == 30
    assert (deployment.start()["parameters"], deployment.schedules()) == (saved, {})


def test_edits_to_a_schedule_of_the_command_line_are_kept(deployment):
    deployment.start(*PATHS, when="600m")
    edited = {"source": "/a", "dest": "/elsewhere", "tp": 2}
    deployment.save_schedule("serve-1", active=False, parameters=edited)
    (schedule,) = deployment.start(*PATHS, when="1200m")["schedules"]
    assert (schedule["active"], schedule["schedule"]["interval"]) == (False, 72_000)
    assert schedule["parameters"] == edited | {"dest": "/b"}
    deployment.save_schedule("serve-1", schedule=YEARLY)
    deployment.start()
    assert [each["schedule"]["cron"] for each in deployment.start()["schedules"]] == [YEARLY["cron"]]


def test_a_schedule_takes_its_paths_from_the_ui_or_is_refused(deployment):
    with pytest.raises(shardflow.RequestError, match="schedule 1 of sweep\n  source: required"):
        deployment.start(when=YEARLY["cron"])
    deployment.start()
    deployment.save(parameters={"source": "/a", "dest": "/b"})
    assert len(deployment.start(when=YEARLY["cron"])["schedules"]) == 1


def test_what_a_version_without_records_left_is_resumed_and_replaced(server, deployment):
    deployment.start(*PATHS, when=YEARLY["cron"], then_stop=True)
    record = server.call("GET", "block_types/slug/shardflow-serve/block_documents/name/sweep")
    server.call("DELETE", f"block_documents/{record['id']}")
    after = deployment.start()
    assert (after["paused"], after["schedules"]) == (False, [])


def test_a_flag_that_an_enforced_schema_rejects_is_a_clear_error(deployment):
    deployment.start()
    deployment.save(enforce_parameter_schema=True)
    with pytest.raises(shardflow.RequestError, match=r"cannot update sweep/scheduled\n.*dtype"):
        deployment.start("sweep.dtype=bf16")


def test_what_was_saved_on_a_files_schedule_stays_with_its_paths(deployment, tmp_path):
    first, second = (f"- {{interval: 1d, parameters: {{source: /a, dest: /{x}, keep: 9}}}}\n" for x in "bc")
    (file := tmp_path / "s.yaml").write_text("sweep:\n" + first + second)
    assert "keep" not in deployment.start(file=str(file))["parameters"]
    slugs = {each["parameters"]["dest"]: slug for slug, each in deployment.schedules().items()}
    deployment.save_schedule(slugs["/b"], parameters={"source": "/a", "dest": "/b", "tp": 2})
    file.write_text("sweep:\n" + second)
    found = {
        each["parameters"]["dest"]: each["parameters"]
        for each in deployment.start(file=str(file))["schedules"]
    }
    assert (found["/b"]["tp"], "tp" in found["/c"]) == (2, False)
