"""Splitting and merging quantised weights: each rank dequantises to that rank of the plain model."""

import json

import pytest
import torch

import shardflow
from tests.checkpoints import assert_same, read, read_ranks, save, save_json
from tests.oracles import quantised, tiny_models
from tests.oracles.quantised import SCHEMES, BlockFp8, save_quantised, unpacked
from tests.oracles.tiny_configs import CONFIGS

FP8_SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 1}


def weights(folder):
    return read(folder / "model.safetensors")


def plain_twin(source, state, folder):
    config = json.loads((source / "config.json").read_text())
    del config["quantization_config"]
    save_json(config, folder / "config.json")
    return save(state, folder / "model.safetensors").parent


def save_tiny(folder, scheme, model):
    state = {key: tensor.bfloat16() for key, tensor in tiny_models.state(model).items()}
    return save_quantised(folder, scheme, state, CONFIGS[model], dtype="bfloat16")


@pytest.mark.parametrize("layout", ["hf", "transformers"])
@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_is_split_and_merged(tmp_path, out, name, layout):
    scheme = SCHEMES[name]
    source = save_quantised(tmp_path / "source", scheme)
    plain = plain_twin(source, unpacked(scheme, weights(source)), tmp_path / "plain")
    expected = read_ranks(shardflow.convert(plain, tmp_path / "expected", tp=2, layout=layout))
    result = shardflow.convert(source, out, tp=2, layout=layout)
    assert_same([unpacked(scheme, rank) for rank in read_ranks(result)], expected)
    assert (out / "config.json").read_bytes() == (source / "config.json").read_bytes()
    assert {key.source for key in result.key_map} == set(weights(source))
    shardflow.verify(out, against=source)

    shardflow.convert(out, tmp_path / "merged", layout="hf")
    assert_same(weights(tmp_path / "merged"), weights(source))
    shardflow.convert(out, tmp_path / "dequantised", layout="hf", dequantize=True)
    assert_same(weights(tmp_path / "dequantised"), weights(plain))
    assert shardflow.compare(out, source).equal


def test_the_first_rank_by_hand(tmp_path, out):
    source = save_quantised(tmp_path / "source", SCHEMES["gptq"])
    first, second = read_ranks(shardflow.convert(source, out, tp=2))
    whole, up, down = weights(source), "model.layers.1.mlp.up_proj.", "model.layers.1.mlp.down_proj."
    assert torch.equal(second[up + "qweight"], whole[up + "qweight"][:, 64:])
    assert torch.equal(second[up + "qzeros"], whole[up + "qzeros"][:, 8:])
    assert torch.equal(second[down + "qweight"], whole[down + "qweight"][8:])
    assert torch.equal(second[down + "scales"], whole[down + "scales"][4:])
    assert second[down + "g_idx"].tolist() == first[down + "g_idx"].tolist() == [n // 16 for n in range(64)]


def unstacked(rank, experts):
    """Stacked experts as modules of their own, for the libraries. A gate's scalar comes before its up's."""
    state = {}
    for key, tensor in rank.items():
        stem, found, name = key.partition(".experts.")
        if not found:
            state[key] = tensor
            continue
        matrix = "gate_up_proj" if name.startswith("gate_up_proj") else "down_proj"
        slot = name.removeprefix(matrix).removeprefix("_")
        own = (
            slot
            if slot in ("qweight", "qzeros", "scales", "g_idx", "input_scale")
            else f"weight_{slot}".rstrip("_")
        )
        for expert in range(experts):
            held = tensor[1:] if slot == "shape" else tensor[expert]
            state[f"{stem}.experts.{expert}.{matrix}.{own}"] = held
    return state


@pytest.mark.parametrize(("model", "ep"), [("mixtral", 1), ("mixtral", 2), ("qwen3_moe", 2)])
@pytest.mark.parametrize("name", ["block fp8", "fp8 per channel", "w4a16 asymmetric", "awq"])
def test_experts(tmp_path, out, name, model, ep):
    scheme = SCHEMES[name]
    source = save_tiny(tmp_path / "source", scheme, model)
    plain = plain_twin(source, unpacked(scheme, weights(source)), tmp_path / "plain")
    options = {"layout": "transformers", "tp": 2, "ep": ep}
    expected = read_ranks(shardflow.convert(plain, tmp_path / "expected", **options))
    found = read_ranks(shardflow.convert(source, out, **options))
    for ours, theirs in zip(found, expected, strict=True):
        experts = next(len(tensor) for key, tensor in theirs.items() if key.endswith("experts.down_proj"))
        assert_same(unpacked(scheme, unstacked(ours, experts)), unstacked(theirs, experts))
    shardflow.convert(out, tmp_path / "merged", layout="hf")
    assert_same(weights(tmp_path / "merged"), weights(source))


@pytest.mark.parametrize("ep", [1, 2])
@pytest.mark.parametrize("name", ["modelopt", "nvfp4", "fp8 per tensor"])
def test_each_gate_and_each_up_projection_keeps_its_own_scalar(tmp_path, out, name, ep):
    source = save_tiny(tmp_path / "source", SCHEMES[name], "mixtral")
    shardflow.convert(source, out, layout="transformers", tp=2, ep=ep)
    shardflow.convert(out, tmp_path / "merged", layout="hf")
    assert_same(weights(tmp_path / "merged"), weights(source))
    shardflow.convert(out, tmp_path / "plain", layout="hf", dequantize=True)
    assert_same(weights(tmp_path / "plain"), unpacked(SCHEMES[name], weights(source)))


def test_gpt_oss_by_expert(tmp_path, out):
    state = quantised.packed_mxfp4(
        {key: each.bfloat16() for key, each in tiny_models.state("gpt_oss").items()}
    )
    source = save(state, tmp_path / "source" / "model.safetensors").parent
    save_json(CONFIGS["gpt_oss"] | {"quantization_config": {"quant_method": "mxfp4"}}, source / "config.json")
    plain = plain_twin(source, quantised.unpacked_mxfp4(state), tmp_path / "plain")
    expected = read_ranks(shardflow.convert(plain, tmp_path / "expected", tp=2, ep=2))
    found = read_ranks(shardflow.convert(source, out, tp=2, ep=2))
    assert_same(list(map(quantised.unpacked_mxfp4, found)), expected)
    shardflow.convert(out, tmp_path / "merged", layout="hf")
    assert_same(weights(tmp_path / "merged"), state)


def test_block_fp8_goes_to_vllm_and_back(tmp_path, out):
    source = save_quantised(tmp_path / "source", scheme := BlockFp8(128), **FP8_SIZES)
    plain = plain_twin(source, unpacked(scheme, weights(source)), tmp_path / "plain")
    expected = read_ranks(shardflow.convert(plain, tmp_path / "expected", layout="vllm", tp=4))
    for ours, theirs in zip(
        read_ranks(shardflow.convert(source, out, layout="vllm", tp=4)), expected, strict=True
    ):
        matrices = {key: tensor for key, tensor in ours.items() if "_proj." in key}
        assert_same(
            unpacked(scheme, matrices), {key: each for key, each in theirs.items() if "_proj." in key}
        )
    shardflow.convert(out, tmp_path / "merged", layout="hf")
    assert_same(weights(tmp_path / "merged"), weights(source))


@pytest.mark.parametrize("name", ["block fp8", "w4a16", "gptq"])
def test_dcp_at_a_mesh(tmp_path, out, name):
    source = save_quantised(tmp_path / "source", SCHEMES[name])
    shardflow.convert(source, out, format="dcp", tp=2, dp_shard=2)
    shardflow.convert(out, tmp_path / "back", format="safetensors")
    assert_same(weights(tmp_path / "back"), weights(source))
    shardflow.convert(out, tmp_path / "plain", format="safetensors", dequantize=True)
    assert_same(weights(tmp_path / "plain"), unpacked(SCHEMES[name], weights(source)))


def test_a_cut_inside_a_block_is_refused_with_the_legal_sizes(tmp_path, out):
    sizes = FP8_SIZES | {"intermediate_size": 256, "num_key_value_heads": 4}
    source = save_quantised(tmp_path / "source", BlockFp8(128), **sizes)
    with pytest.raises(
        shardflow.RequestError, match="2 quantised blocks of 128 rows do not divide by 4"
    ) as error:
        shardflow.convert(source, out, tp=4)
    assert "This model shards across 1 or 2 ranks." in str(error.value)
    inspection = shardflow.inspect(source)
    assert (inspection.schemes, inspection.legal_tp) == (("block FP8 (128x128)",), (1, 2))
    assert inspection.layouts == {"hf": (1, 2), "transformers": (1, 2), "vllm": (1, 2)}
    assert shardflow.convert(source, out, tp=4, dequantize=True).tp == 4


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("gptq", {"layout": "vllm"}, "vllm holds only block FP8"),
        (
            "block fp8",
            {"layout": "megatron"},
            "quantised weights go only to .* --dequantize makes them plain",
        ),
        ("block fp8", {"tp": 2, "dtype": "float16"}, "cannot be cast without --dequantize"),
        ("block fp8", {"quantize": "fp8-channel"}, "Give --dequantize too"),
    ],
)
def test_refusals(tmp_path, out, name, options, words):
    with pytest.raises(shardflow.RequestError, match=words):
        shardflow.convert(save_quantised(tmp_path / "source", SCHEMES[name]), out, **options)


def test_ranks_that_were_quantised_one_by_one_can_only_be_dequantised(tmp_path, out):
    """A row-parallel matrix then has other channel scales on each rank."""
    scheme, key = SCHEMES["fp8 per channel"], "model.layers.0.mlp.down_proj.weight"
    release = shardflow.convert(
        save_quantised(tmp_path / "source", scheme), ranks := tmp_path / "ranks", tp=2
    )
    first, second = read_ranks(release)
    second[f"{key}_scale"] *= 2
    save(second, ranks / next(file.name for file in release.files if file.rank == 1))
    (ranks / "model.shardflow.json").unlink()
    with pytest.raises(shardflow.RequestError, match=r"weight_scale: rank 1 differs from rank 0"):
        shardflow.convert(ranks, out)
    with pytest.raises(shardflow.RequestError, match="a rank could get another's scales"):
        shardflow.convert(ranks, out, replicas="first")
    shardflow.convert(ranks, out, dequantize=True)
    assert torch.equal(
        weights(out)[key], torch.cat([unpacked(scheme, rank)[key] for rank in (first, second)], 1)
    )


def test_scales_as_bytes_do_not_go_to_vllm(tmp_path, out):
    source = save_quantised(tmp_path / "source", BlockFp8(128, torch.uint8), **FP8_SIZES)
    with pytest.raises(shardflow.RequestError, match="stored as uint8 for plain numbers"):
        shardflow.convert(source, out, layout="vllm")


def test_a_tolerance_is_for_values_and_not_for_scales(tmp_path):
    first, second = (save_quantised(tmp_path / name, BlockFp8()) for name in "ab")
    state = {key: each * 4 if "scale" in key else each.clone() for key, each in weights(first).items()}
    save(state, second / "model.safetensors")
    assert not shardflow.compare(first, second, atol=0.01).equal


def test_the_quantisers_own_file_tells_gptqs_format(tmp_path, out):
    folders = [save_quantised(tmp_path / name, SCHEMES[name]) for name in ("gptq", "gptq v2")]
    for folder in folders:
        config = json.loads((folder / "config.json").read_text())
        save_json(config["quantization_config"], folder / "quantize_config.json")
        del config["quantization_config"]["checkpoint_format"]
        save_json(config, folder / "config.json")
    assert not shardflow.compare(*folders).equal
    assert_same(
        shardflow.load(folders[1], dequantize=True), unpacked(SCHEMES["gptq v2"], weights(folders[1]))
    )


@pytest.mark.parametrize("options", [{"dequantize": True}, {"tp": 2}], ids=str)
def test_autogptqs_biases_are_left_out_if_they_are_zero(tmp_path, out, options):
    source = save_quantised(tmp_path / "source", SCHEMES["gptq"])
    expected = read_ranks(shardflow.convert(source, tmp_path / "expected", **options))
    state = {key: each.clone() for key, each in weights(source).items()}
    scales = {key: each for key, each in state.items() if key.endswith(".scales")}
    state |= {key.replace(".scales", ".bias"): torch.zeros_like(each[0]) for key, each in scales.items()}
    save(state, source / "model.safetensors")
    assert_same(read_ranks(shardflow.convert(source, out, **options)), expected)
    shardflow.verify(out, against=source)
    state["model.layers.1.mlp.up_proj.bias"][3] = 1
    save(state, source / "model.safetensors")
    with pytest.raises(shardflow.RequestError, match=r"up_proj\.bias: is not zero"):
        shardflow.convert(source, tmp_path / "refused", **options)


def test_quantised_experts_are_not_stacked_for_from_pretrained(tmp_path, out):
    source = save_tiny(tmp_path / "source", SCHEMES["fp8 per channel"], "mixtral")
    ranks = shardflow.convert(source, tmp_path / "ranks", tp=2).dest
    with pytest.raises(shardflow.RequestError, match="would load quantised experts without their scales"):
        shardflow.convert(ranks, out, layout_option="experts=stacked")
