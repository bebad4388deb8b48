"""Adapters and checkpoints to average, on S3, on a cluster and in a sweep."""

import json

import pytest
import torch

import shardflow
from shardflow.operations.sweeping.backlog import Backlog
from shardflow.operations.sweeping.request import sweep_request
from tests.checkpoints import distinct, llama_state, save, save_json, save_llama
from tests.cluster.test_driver import InProcessPool, contents, convert_on_pool
from tests.oracles.quantised import CONFIG

SIZES = CONFIG | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "num_hidden_layers": 1}


def save_step(folder):
    state = llama_state(SIZES, torch.bfloat16)
    own = {key: distinct(folder.name + key, each.shape, each.dtype) for key, each in state.items()}
    return save_llama(folder, own, **SIZES)


def save_adapter(folder, alpha=8):
    stem = "base_model.model.model.layers.0.mlp.up_proj"
    shapes = {"lora_A.weight": (4, 256), "lora_B.weight": (256, 4), "lora_magnitude_vector": (256,)}
    tensors = {f"{stem}.{name}": distinct(name, shape) for name, shape in shapes.items()}
    save(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": alpha, "use_dora": True}
    return save_json(settings, folder / "adapter_config.json").parent


@pytest.fixture
def inputs(tmp_path):
    return {
        "source": save_step(tmp_path / "runs" / "step-1"),
        "average_with": save_step(tmp_path / "other"),
        "adapter": save_adapter(tmp_path / "adapter"),
    }


def test_all_inputs_in_a_bucket(inputs, bucket, out):
    shardflow.convert(dest=out / "local", quantize="fp8-block", **inputs)
    urls = {name: bucket.upload(folder, name) for name, folder in inputs.items()}
    result = shardflow.convert(dest=out / "s3", quantize="fp8-block", source_option=bucket.options, **urls)
    assert contents(out / "s3") == contents(out / "local")
    assert [each.url for each in result.inputs] == [urls["average_with"], urls["adapter"]]
    assert bucket.server.secret not in (out / "s3" / "model.shardflow.json").read_text()
    shardflow.verify(out / "s3", against=urls["source"], source_option=bucket.options)


def test_a_signed_link_to_an_input_stays_out_of_the_manifest(inputs, bucket, out):
    bucket.upload(inputs["average_with"], "other")
    link = bucket.signed("other/model.safetensors")
    result = shardflow.convert(inputs["source"], out, average_with=link, model=inputs["source"])
    recorded = (out / "model.shardflow.json").read_text() + result.model_dump_json()
    assert "Signature" in link
    assert "Signature" not in recorded
    assert json.loads((out / "model.shardflow.json").read_text())["inputs"][0]["role"] == "averaged"


def test_a_cluster_makes_the_release_of_one_machine(inputs, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {name: folder.relative_to(tmp_path) for name, folder in inputs.items()}
    options |= {"quantize": "fp8-block", "layout": "vllm", "tp": 2}
    alone = shardflow.convert(dest=out / "alone", **options)
    together = convert_on_pool(dest=out / "together", pool=InProcessPool(), memory="512KiB", **options)
    assert contents(out / "together") == contents(out / "alone")
    errors = (each.verification.quantisation_error for each in (together, alone))
    assert next(errors) == pytest.approx(next(errors), abs=1e-5)


def test_a_sweep_notices_a_changed_adapter(inputs, out):
    def look(**options):
        recipe = shardflow.Recipe(**inputs | {"source": inputs["source"].parent, "dest": out} | options)
        (status,) = Backlog(sweep_request(recipe, None, None, 0)).statuses
        return status

    shardflow.convert(dest=out / "step-1", **inputs)
    assert look().outcome == "already-published"
    assert look(adapter=()).outcome == "failed"
    save_adapter(inputs["adapter"], alpha=16)
    assert "another version of an adapter" in look().detail
    assert look(overwrite=True).outcome is None
