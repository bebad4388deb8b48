"""The deployments under `shardflow serve`, driven as their users drive them."""

import itertools
import json
import os
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import shardflow
from benchmarks import synthetic
from benchmarks.servers import serving_until_interrupted
from tests.checkpoints import COSMOS, assert_same, distinct, llama_state, read, save_cosmos, save_llama
from tests.flows.server import eventually
from tests.oracles import reference

STAGES = ["fetch", "remap", "shard", "verify", "publish"]
ROOT = Path(__file__).parents[2]


def test_four_deployments_with_no_schedule_and_a_form_that_explains_itself(served):
    for name in ("convert/on-demand", "sweep/scheduled", "compare/on-demand", "audit/scheduled"):
        deployment = served.call("GET", f"deployments/name/{name}")
        assert (deployment["schedules"], deployment["paused"]) == ([], False)
        schema = deployment["parameter_openapi_schema"]
        for field, shown in schema["properties"].items():
            assert shown["title"][0].isupper()
            assert shown["description"].endswith(".")
            assert "--" not in shown["description"], field
            assert ("On by default" in shown["description"]) == (shown.get("default") is True)
            assert shown.get("default") in shown.get("enum", [shown.get("default")])
            assert "anyOf" not in shown


def test_every_submission_becomes_a_run_while_the_runner_polls(served):
    deployment = served.call("GET", "deployments/name/audit/scheduled")["id"]
    later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}

    def submit(_):
        return served.call("POST", f"deployments/{deployment}/create_flow_run", state=later)["id"]

    with ThreadPoolExecutor(5) as pool:
        runs = set(pool.map(submit, range(25)))
    assert len(runs) == 25
    for run in runs:
        served.call("DELETE", f"flow_runs/{run}")


def test_a_form_with_no_paths_fails_with_one_line(served):
    run = served.ended(served.start("convert/on-demand", dest=" "))
    assert run["state_type"] == "FAILED"
    assert run["state"]["message"] == "Source and Destination must be filled in"


def test_deployment_run_publishes_and_leaves_a_graph_a_report_and_an_event(served, cosmos, out):
    run = served.watch("convert/on-demand", source=cosmos, dest=out, tp=2, name=100, drop="*.0.ffn_norm.*")
    expected = {k: v for k, v in synthetic.state_dict(COSMOS).items() if ".0.ffn_norm." not in k}
    assert_same([read(out / f"100_model_mp_{rank}.pt") for rank in range(2)], reference.split(expected, 2))
    assert run["name"] == "source/model.pt → tp 2"
    assert served.tasks(run["id"], 5) == [(stage, "COMPLETED", 1) for stage in STAGES]
    nodes = dict(served.call("GET", f"flow_runs/{run['id']}/graph-v2")["nodes"])
    edges = {
        (nodes[parent["id"]]["label"], node["label"]) for node in nodes.values() for parent in node["parents"]
    }
    assert {tuple(label.rpartition(" ")[2] for label in edge) for edge in edges} == set(
        itertools.pairwise(STAGES)
    )
    report = served.report(run["id"])
    for file in shardflow.verify(out).files:
        assert f"` {file.name} ` | {file.role} | {file.size:,} | ` {file.checksum} `" in report
    for fact in (str(cosmos), 'dropped: "Drop"', "Split by columns", "byte for byte", "| fetch | remap |"):
        assert fact in report
    (event,) = eventually(lambda: served.releases(out))
    assert (event["manifest"], event["tp"]) == (str(out / "100.shardflow.json"), 2)


def test_a_bad_request_fails_once_with_our_message_as_its_state(served, cosmos, out):
    source = shutil.move(cosmos, cosmos.with_name("made with --tp 2.pt"))
    run = served.watch("convert/on-demand", code=1, source=source, dest=out, tp=3, drop="none")
    assert (run["state_type"], run["run_count"]) == ("FAILED", 1)
    assert run["state"]["message"].splitlines()[:2] == [
        f"cannot shard {source} across 3 ranks. This model shards across 1, 2 or 4 ranks.",
        '  "Drop" none matches no key',
    ]
    assert served.tasks(run["id"], 3)[-1] == ("shard", "FAILED", 1)
    assert "8 heads do not divide by 3" in served.report(run["id"])
    logs = eventually(lambda: (logs := served.logs(run["id"])).count("in state Failed") == 2 and logs)
    assert (logs.count("cannot shard"), logs.count(run["state"]["message"])) == (1, 1)
    assert "Traceback" not in logs


def test_bucket_to_bucket_with_a_block_and_then_an_audit_and_a_comparison(served, bucket, block, cosmos):
    source, name = bucket.put("in/model.pt", cosmos.read_bytes()), block(json.dumps(bucket.options))
    dest = bucket.url("out/tp4")
    runs = [
        served.start(
            "convert/on-demand",
            source=source,
            dest=dest,
            tp=4,
            source_credentials=name,
            dest_credentials=name,
        )
    ]
    assert served.ended(runs[0])["state_type"] == "COMPLETED"
    assert shardflow.verify(dest, against=cosmos, dest_option=bucket.options).comparison.tensors == 25
    runs.append(served.start("compare/on-demand", a=source, b=dest, a_credentials=name))
    runs.append(served.start("audit/scheduled", prefix=bucket.url("out"), credentials=name))
    assert served.ended(runs[1])["state"]["message"] == "The checkpoints are equal, byte for byte"
    assert served.ended(runs[2])["state"]["message"].startswith("1 release intact")
    assert bucket.server.secret.encode() not in served.everything_stored()


def test_progress_is_live_and_cancel_cleans_up(served, bucket, proxy, block, cosmos):
    proxy.rule = lambda request: "stall" if request.kind == "part" and "_mp_1" in request.key else None
    run = served.start(
        "convert/on-demand",
        source=cosmos,
        dest=bucket.url("out"),
        tp=2,
        dest_credentials=block(proxy.options),
    )
    (progress,) = eventually(lambda: served.artifacts(run, "progress"))
    assert re.fullmatch(r"shard: .+ of 121 kB.*", progress["description"])
    assert any("_mp_0" in key for key in proxy.open_uploads())
    served.cancel(run)
    assert served.ended(run)["state_type"] == "CANCELLED"
    assert (bucket.contents("out"), proxy.open_uploads()) == ({}, [])
    assert json.loads(
        bucket.client.get_object(Bucket=bucket.name, Key="out/.shardflow.lease")["Body"].read()
    ) == {"holder": None}
    for fact in ("## Cancelled", "Nothing was published", "lease was given up", "` model_model_mp_1.pt `"):
        assert fact in served.report(run)
    assert re.fullmatch(r"shard: stopped at \d+%", served.artifacts(run, "progress")[0]["description"])
    assert served.tasks(run, 3)[-1] == ("shard", "CANCELLED", 1)
    assert "crash" not in served.logs(run).lower()


def test_retry_after_a_crashed_worker_finishes_the_job(served, bucket, proxy, block, cosmos, out):
    proxy.rule = lambda request: "stall" if request.kind == "get" and list(out.glob(".*/*_mp_*")) else None
    source = bucket.put("model.pt", cosmos.read_bytes())
    run = served.start(
        "convert/on-demand", source=source, dest=out, tp=2, source_credentials=block(proxy.options)
    )
    eventually(lambda: list(out.glob(".*/*_mp_*")))
    os.kill(int((out / ".shardflow.lease").read_text().split()[1]), signal.SIGKILL)
    assert served.ended(run)["state_type"] == "CRASHED"
    proxy.rule = lambda request: None
    served.python("-m", "prefect", "flow-run", "retry", run)
    assert served.ended(run)["state_type"] == "COMPLETED"
    assert shardflow.verify(out, against=cosmos).comparison.tensors == 25
    assert not list(out.glob(".*"))


def test_the_example_rolls_out_only_forwards(served, tmp_path, out):
    from shardflow.flows.convert import convert

    command, log = [sys.executable, ROOT / "deployments" / "rollout.py"], tmp_path / "rollout.log"
    with serving_until_interrupted(command, log, served.environment, ready="is being served"):
        source = save_cosmos(tmp_path / "model.pt")
        convert(str(source), str(out / "step-10"))
        eventually(lambda: f"rolling out {out}/step-10" in log.read_text())
        for step in ("step-9", "best", "step-11"):
            convert(str(source), str(out / step))
        eventually(lambda: f"rolling out {out}/step-11" in log.read_text())
    started = served.query("flow_runs", flows={"name": {"any_": ["roll-out"]}})
    assert sorted(int(run["parameters"]["step"]) for run in started) == [10, 11]


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium on PATH")
def test_the_form_starts_a_run_whose_report_shows_keys_as_text(served, tmp_path, out):
    odd = [
        "<img src=x onerror=alert(1)>",
        "[a](https://example.invalid) | `b` **c**",
        "d\\|e www.example.invalid",
    ]
    source = save_llama(tmp_path / "my *model*", llama_state() | {key: distinct(key, (2,)) for key in odd})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.route("**/*", lambda r: r.continue_() if r.request.url.startswith(served.ui) else r.abort())
        page.set_default_timeout(30_000)
        deployment = served.call("GET", "deployments/name/convert/on-demand")
        page.goto(f"{served.ui}/v2/deployments/deployment/{deployment['id']}/run")
        page.get_by_label("Run Name").fill("tiny-llama")
        page.get_by_label("Source", exact=True).fill(f" {source} \n")
        page.get_by_label("Destination", exact=True).fill(f" {out}")
        labels = [label.removesuffix(" (Optional)") for label in page.locator("form label").all_inner_texts()]
        assert labels[1:7] == [
            "Source",
            "Destination",
            "Tensor-parallel ranks",
            "Layout",
            "Data type",
            "Model",
        ]
        page.get_by_role("switch", name="Enforce Parameter Schema").click()
        page.get_by_text("keep", exact=True).click()
        page.get_by_role("option", name="bfloat16").click()
        # The route above lets requests through only while Playwright itself is waiting.
        with page.expect_response("**/create_flow_run") as submitted:
            page.get_by_role("button", name="Submit").click()
        assert submitted.value.ok, submitted.value.text()
        assert submitted.value.request.post_data_json["enforce_parameter_schema"] is True
        run = served.ended(submitted.value.json()["id"])
        assert (run["state_type"], run["name"]) == ("COMPLETED", "tiny-llama")
        assert str(read(out / "model.safetensors")["lm_head.weight"].dtype) == "torch.bfloat16"

        page.goto(f"{served.ui}/v2/runs/flow-run/{run['id']}")
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_role("link").filter(has_text="convert-report").first.click()
        # The card that was clicked shows the heading too, so wait until its page has gone.
        page.wait_for_url("**/artifacts/**")
        page.get_by_role("tab", name="Parameters").wait_for(state="detached")
        expect(page.get_by_role("heading", name="Published hf, safetensors, 1 rank").first).to_be_visible(
            timeout=30_000
        )
        shown = eventually(page.locator("td code, li code").all_inner_texts, 30)
        assert {*odd[:2], "d\\\\x7ce www.example.invalid", f"{source}/model.safetensors"} <= set(shown)
        assert page.locator("img[src=x], a[href*='example.invalid']").count() == 0
        picture = page.locator("pre").filter(has_text="Whole, on one rank")
        assert picture.evaluate("shown => shown.scrollWidth - shown.clientWidth") == 0
