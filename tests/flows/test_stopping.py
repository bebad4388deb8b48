"""Stopping `serve`, or a sweep, in the middle of a conversion."""

from tests.checkpoints import save_cosmos
from tests.flows.server import eventually


def test_cancelling_a_sweep_and_ctrl_c_leave_nothing_behind(server, bucket, proxy, block, tmp_path):
    for step in (1, 2):
        save_cosmos(tmp_path / "runs" / f"step-{step}" / "model.pt")
    proxy.rule = lambda request: "stall" if request.kind == "part" and "_mp_1" in request.key else None
    parameters = {"dest": bucket.url("out"), "tp": 2, "min_age": 0, "dest_credentials": block(proxy.options)}

    def stalled_sweep():
        before = len(proxy.seen("part", "_mp_1"))
        run = server.start("sweep/scheduled", source=tmp_path / "runs", **parameters)
        eventually(lambda: len(proxy.seen("part", "_mp_1")) > before)
        return run

    with server.serving() as process:
        server.cancel(run := stalled_sweep())
        assert server.ended(run)["state_type"] == "CANCELLED"
        assert (bucket.listed(), proxy.open_uploads()) == (["out/step-2/.shardflow.lease"], [])
        (subflow,) = server.subflows(run)
        assert server.ended(subflow["id"])["state_type"] == "CANCELLED"
        assert "## Cancelled" in server.report(run)
        assert "Nothing was published" in server.report(subflow["id"])
        run = stalled_sweep()
    assert process.returncode == 0
    assert (bucket.listed(), proxy.open_uploads()) == (["out/step-2/.shardflow.lease"], [])
    assert server.ended(run)["state_type"] == "CANCELLED"
    assert "## Cancelled" in server.report(run)
    assert server.call("GET", "deployments/name/sweep/scheduled")["paused"] is True
    assert "KeyboardInterrupt" not in (server.home / "serve.log").read_text()
