"""The convert flow, called from the command line and from Python, on a real Prefect server."""

import contextvars
import inspect
import itertools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect.blocks.core import Block
from prefect.exceptions import TerminationSignal
from pydantic import SecretStr

import shardflow
from benchmarks import synthetic
from benchmarks.servers import free_port
from shardflow.flows.convert import convert
from shardflow.flows.parameters import recipe_of
from shardflow.flows.sweep import sweep
from shardflow.tasks import running
from tests.checkpoints import COSMOS, assert_same, read, save_llama, snapshot
from tests.flows.server import Server, eventually
from tests.oracles import reference


def test_five_tasks_publish_and_a_second_run_rewrites_nothing(server, cosmos, out):
    assert json.loads(server.convert(cosmos, out, "--tp", 2, "--json").stdout)["status"] == "published"
    ranks = [read(out / f"model_model_mp_{rank}.pt") for rank in range(2)]
    assert_same(ranks, reference.split(synthetic.state_dict(COSMOS), 2))
    run, tasks = server.latest(5)
    assert tasks == [(stage, "COMPLETED", 1) for stage in ("fetch", "remap", "shard", "verify", "publish")]
    assert (run["state_type"], run["parameters"]["tp"]) == ("COMPLETED", 2)

    before = snapshot(out)
    assert "nothing was rewritten" in server.convert(cosmos, out, "--tp", 2).stdout
    assert snapshot(out) == before


def test_the_report_names_the_further_inputs_and_the_worst_errors(server, llama, tmp_path, out):
    other = save_llama(tmp_path / "other")
    result = convert(
        str(llama), str(out), average_with=[str(other)], average_weights=[3, 1], quantize="fp8-channel"
    )
    report = server.report(server.newest()["id"])
    assert f"**Averaged with:** ` {other} `" in report
    assert "averaged with 1 other checkpoint" in report
    assert "_proj.weight" in report.partition("Quantisation error")[2].partition("#")[0]
    config, values, store = report.partition("What was checked")[2].strip().splitlines()[2:5]
    assert config.startswith("| The source is the model that its config describes | ` fits: ")
    assert values.startswith("| Every output value follows from the source | ")
    assert "equal to the source averaged" in values
    assert store == f"| The store holds what was verified | ` {result.store_check.detail} ` |"


def test_a_bad_request_fails_once_with_our_message(server, cosmos, out):
    done = server.convert(cosmos, out, "--tp", 3, code=2)
    assert "Traceback" not in done.stderr
    assert done.stderr.count("This model shards across 1, 2 or 4 ranks.") == 1
    run, tasks = server.latest(3)
    assert tasks[-1] == ("shard", "FAILED", 1)
    assert "8 heads do not divide by 3" in run["state"]["message"]


@pytest.mark.parametrize(("call", "spared", "task"), [("pwrite", 0, "shard"), ("replace", 6, "publish")])
def test_a_storage_failure_is_retried(server, cosmos, out, monkeypatch, call, spared, task):
    honest, calls = getattr(os, call), itertools.count()

    def once(*arguments):
        if next(calls) == spared:
            raise OSError(5, "Input/output error")
        return honest(*arguments)

    monkeypatch.setattr(os, call, once)
    assert convert(str(cosmos), str(out), tp=4).status == "published"
    monkeypatch.undo()
    assert [name for name, _, runs in server.latest(5)[1] if runs == 2] == [task]
    assert not [name for name in os.listdir(out) if name.startswith(".")]
    assert shardflow.verify(out, against=cosmos).comparison.tensors == 25


def test_a_caller_in_python_gets_our_error(server, cosmos, out):
    with pytest.raises(shardflow.RequestError, match="expected cosmos, cosmos-te"):
        convert(str(cosmos), str(out), layout="cosmo")
    assert "did you mean cosmos?" in server.report(server.newest()["id"])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"source": "https://127.0.0.1:1/model.pt?signature=hunter2"}, "must hold no password or query"),
        ({"source_credentials": "hunter2"}, "expected a block's name"),
        ({"dest_credentials": "secret/absent"}, "there is no block secret/absent"),
    ],
)
def test_credentials_are_taken_only_from_blocks(server, cosmos, out, parameters, message):
    with pytest.raises(shardflow.RequestError, match=message) as refusal:
        convert(**{"source": str(cosmos), "dest": str(out)} | parameters)
    run = server.newest()
    assert "hunter2" not in str(refusal.value) + run["name"] + server.report(run["id"])


def test_a_block_of_prefect_aws_is_read_without_that_package(server, bucket, cosmos, out):
    class AwsCredentials(Block):
        _block_type_name = "AWS Credentials"
        aws_access_key_id: str
        aws_secret_access_key: SecretStr
        profile_name: str | None = None
        aws_client_parameters: dict

    AwsCredentials(
        aws_access_key_id=bucket.server.key,
        aws_secret_access_key=bucket.server.secret,
        aws_client_parameters={"endpoint_url": bucket.server.endpoint, "use_ssl": True, "verify": None},
    ).save("store")
    result = convert(
        bucket.put("m.pt", cosmos.read_bytes()), str(out), source_credentials="aws-credentials/store"
    )
    assert_same(read(out / result.files[0].name), synthetic.state_dict(COSMOS))


def test_a_block_for_minio_is_read_too(server, bucket, cosmos):
    class MinIOCredentials(Block):
        _block_type_name = "MinIO Credentials"
        minio_root_user: str
        minio_root_password: SecretStr
        aws_client_parameters: dict

    MinIOCredentials(
        minio_root_user=bucket.server.key,
        minio_root_password=bucket.server.secret,
        aws_client_parameters={"endpoint_url": bucket.server.endpoint},
    ).save("store")
    convert(str(cosmos), bucket.url("out"), dest_credentials=" minio-credentials/store ")
    checked = shardflow.verify(bucket.url("out"), against=cosmos, dest_option=bucket.options)
    assert checked.comparison.tensors == 25


def test_a_flow_without_a_process_of_its_own_heeds_cancel(server, bucket, proxy, block, cosmos):
    def stall(request):
        if request.kind == "part" and "_mp_" in request.key:
            server.cancel(server.newest()["id"])
            return "stall"
        return None

    proxy.rule = stall
    with pytest.raises(running.CancelledError):
        convert(str(cosmos), bucket.url("out"), tp=2, dest_credentials=block(proxy.options))
    assert eventually(lambda: server.newest()["state_type"] == "CANCELLED")
    assert bucket.contents("out") == {}
    assert "Nothing was published" in server.report(server.newest()["id"])


def test_a_cancel_among_the_final_renames_leaves_a_whole_release(server, cosmos, out, monkeypatch):
    honest, stops = os.replace, [TerminationSignal(signal.SIGTERM)]

    def replace(old, new):
        if str(new).endswith("_mp_1.pt") and stops:
            raise stops.pop()
        honest(old, new)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr("prefect._internal.control_listener._intent", "cancel")  # as a runner tells it
    with (
        ThreadPoolExecutor() as thread,
        pytest.raises(TerminationSignal),
    ):  # it has no signal handlers to keep
        thread.submit(contextvars.copy_context().run, convert, str(cosmos), str(out), 2).result()
    assert shardflow.verify(out, against=cosmos).comparison.tensors == 25
    assert "so it is published" in server.report(server.newest()["id"])


def test_a_urls_query_never_becomes_a_parameter(server, out):
    done = server.convert("memory://bucket/model.pt?token=hunter2", out, code=2)
    run, _ = server.latest(1)
    assert run["parameters"]["source"] == "memory://bucket/model.pt"
    assert "hunter2" not in json.dumps([run, server.query("logs"), done.stdout, done.stderr])


def test_bucket_to_bucket_with_no_secret_on_the_server(server, bucket, cosmos):
    source = bucket.put("model.pt", cosmos.read_bytes())
    flags = [*bucket.flags("--source-option"), *bucket.flags("--dest-option"), "--debug"]
    runs = [server.convert(source, bucket.url("out"), "--tp", 2, *flags)]
    assert len(shardflow.verify(bucket.url("out"), dest_option=bucket.options).files) == 3
    runs.append(server.convert(source, "s3://absent/out", *flags, code=3))
    assert server.latest(3)[1][-1] == ("shard", "FAILED", 1)  # a permanent failure is not retried
    stored = [server.query(kind) for kind in ("flow_runs", "task_runs", "logs", "artifacts")]
    seen = json.dumps([stored, [run.stdout + run.stderr for run in runs]])
    assert "NoSuchBucket" in json.dumps(stored)
    assert bucket.server.secret not in seen
    assert bucket.server.key not in seen


def test_an_unreachable_server_is_a_clear_error(tmp_path, cosmos, out):
    done = Server(tmp_path, free_port()).convert(cosmos, out, code=3)
    assert "cannot reach http://127.0.0.1" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_flows_take_the_recipes_fields_with_their_defaults():
    defaults = {name: p.default for name, p in inspect.signature(convert.fn).parameters.items()}
    storage = {"source_option", "dest_option", "source_credentials", "dest_credentials"}
    assert set(defaults) ^ set(shardflow.Recipe.model_fields) == storage | {
        "layout_file",
        "source_layout_file",
    }
    given = {"source": "a", "dest": "b"}
    assert recipe_of(defaults | given).model_dump() == shardflow.Recipe(**given).model_dump()
    swept = {name: p.default for name, p in inspect.signature(sweep.fn).parameters.items()}
    unlike = {name for name in swept | defaults if swept.get(name, ...) != defaults.get(name, ...)}
    assert unlike == {"name", "latest", "glob", "min_age", "keep", "require_finite"}
