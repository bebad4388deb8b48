"""Mixtures of experts. The matrices are square, so that no shape shows a wrong order or a transpose."""

import gc
import itertools
import json
import math
import time

import pytest

import shardflow
from tests.checkpoints import assert_same, save_json
from tests.oracles import by_hand
from tests.oracles.experts import FAMILIES, experts, save_moe, state_of
from tests.oracles.forward_passes import assert_same_logits, pretrained
from tests.oracles.releases import assert_refused, loaded, ranks_of, read_dcp

FORMS = ["separate", "stacked", "projs", "deepep"]


def only_experts(rank):
    return {key: tensor for key, tensor in rank.items() if ".mlp." in key or "_moe." in key}


@pytest.mark.parametrize("old", [*FORMS, "legacy"])
def test_every_form_to_every_other(tmp_path, old):
    source = save_moe(tmp_path, old)
    for new in FORMS:
        assert_same(loaded(source, layout_option=f"experts={new}"), state_of(new))
    assert_same(loaded(source, layout=None), state_of("projs" if old == "legacy" else old))


@pytest.mark.parametrize("form", FORMS)
def test_ranks_of_every_form(tmp_path, out, form):
    source = save_moe(tmp_path / "source", "legacy")
    result = shardflow.convert(source, out, tp=2, layout_option=f"experts={form}", memory="64KiB")
    assert_same(list(map(only_experts, ranks_of(result))), [experts(form, tp=2, rank=r) for r in range(2)])
    assert_same(loaded(out), state_of("separate"))
    assert shardflow.compare(source, out).equal


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", ["vllm", "sglang"])
def test_through_a_server_and_back_to_transformers(tmp_path, out, family, layout):
    result = shardflow.convert(
        save_moe(tmp_path / "source", "deepep", family), tmp_path / "to", layout=layout, tp=4
    )
    assert_same(list(map(only_experts, ranks_of(result))), [experts(layout, family, 4, r) for r in range(4)])
    assert "triton" in result.usage
    form = "stacked" if layout == "vllm" else "separate"
    shardflow.convert(tmp_path / "to", out, layout="hf", layout_option=f"experts={form}")
    assert_same_logits(out, save_moe(tmp_path / "hub", "separate", family))


@pytest.mark.parametrize("family", FAMILIES)
def test_stacked_is_what_transformers_holds(tmp_path, family):
    source = save_moe(tmp_path, "separate", family)
    assert_same(loaded(source, layout_option="experts=stacked"), pretrained(source).state_dict())


def test_stacked_experts_in_dcp(tmp_path, out):
    shardflow.convert(
        save_moe(tmp_path / "source", "separate"), out, dp_shard=5, layout_option="experts=deepep"
    )
    assert_same(read_dcp(out), state_of("deepep"))


def test_what_does_not_fit(tmp_path, out):
    assert_refused(
        "experts.12.up_proj.weight: missing", save_moe(tmp_path / "a", "separate", num_experts=13), out
    )
    source = save_moe(tmp_path / "b", "separate")
    assert_refused(
        "fuses it with a tensor that is not there", source, out, layout="vllm", drop="*.experts.11.*"
    )
    assert_refused("meta cannot hold qwen3_moe", source, out, layout="meta")
    mixed = state_of("stacked") | experts("projs")
    config = FAMILIES["qwen3_moe"] | {"model_type": "qwen3_moe"}
    assert_refused(
        "gate_projs: vllm has no place", by_hand.save_hf(tmp_path / "c", mixed, **config), out, layout="vllm"
    )


def seconds_to_plan(folder, layers):
    """With Qwen3-235B's 128 experts a layer, in a file of nothing but its header."""
    shapes, header, end = {}, {}, 0
    for key, tensor in state_of("separate").items():
        for i, e in itertools.product(range(layers), range(128 if ".experts.0." in key else 1)):
            name = key.replace("layers.0.", f"layers.{i}.").replace("experts.0.", f"experts.{e}.")
            shapes[name] = [128, 32] if ".mlp.gate." in key else list(tensor.shape)
    for key, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    sizes = {"model_type": "qwen3_moe", "num_hidden_layers": layers, "num_experts": 128}
    save_json(by_hand.CONFIG | FAMILIES["qwen3_moe"] | sizes, folder / "config.json")
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)

    before = time.process_time()
    assert shardflow.inspect(folder).layouts["vllm"] == (1, 2, 4, 8)
    plan = shardflow.convert(folder, folder / "out", layout="vllm", tp=2, dry_run=True)
    assert len(plan.key_map) == 3 + 393 * layers
    return time.process_time() - before


def test_planning_takes_time_in_proportion_to_the_keys(tmp_path):
    gc.disable()  # one full collection would outweigh both
    try:
        assert seconds_to_plan(tmp_path / "large", 8) < 8 * 3 * seconds_to_plan(tmp_path / "small", 1)
    finally:
        gc.enable()
