"""--dequantize against the libraries' own dequantisers, bit for bit."""

import json

import pytest
import torch
import transformers

import shardflow
from tests.checkpoints import assert_same, read, read_ranks, save, save_json, snapshot
from tests.oracles import quantised, tiny_models
from tests.oracles.quantised import CONFIG, SCHEMES, BlockFp8, save_quantised, unpacked
from tests.oracles.tiny_configs import CONFIGS

QUERY = "model.layers.0.self_attn.q_proj"


def weights(folder):
    return read(folder / "model.safetensors")


def edited(folder, **tensors):
    """Some of the first query projection's tensors. None removes one."""
    state = weights(folder) | {f"{QUERY}.{name}": tensor for name, tensor in tensors.items()}
    save({key: tensor for key, tensor in state.items() if tensor is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("memory", ["512MiB", "96KiB"])
@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme(tmp_path, out, name, memory):
    source = save_quantised(tmp_path / "source", SCHEMES[name], num_hidden_layers=1)
    before = snapshot(source)
    result = shardflow.convert(source, out, dequantize=True, memory=memory)
    assert_same(weights(out), unpacked(SCHEMES[name], weights(source)))
    assert json.loads((out / "config.json").read_text()) == CONFIG | {"num_hidden_layers": 1}
    assert {key.source for key in result.key_map} == set(weights(source))
    assert shardflow.verify(out, against=source).comparison.formulas == result.verification.formulas
    assert snapshot(source) == before


@pytest.mark.parametrize("memory", ["512MiB", "200KiB"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_partial_blocks_at_the_edges(tmp_path, out, dtype, memory):
    """transformers' own dequantiser raises for 576 rows, and misreads 192."""
    sizes = {"hidden_size": 192, "intermediate_size": 576, "num_hidden_layers": 1}
    source = save_quantised(tmp_path / "source", scheme := BlockFp8(128), **sizes)
    shardflow.convert(source, out, dequantize=True, dtype=dtype, memory=memory)
    expected = unpacked(scheme, weights(source), getattr(torch, dtype))
    assert_same(weights(out), {key: tensor.to(getattr(torch, dtype)) for key, tensor in expected.items()})
    assert json.loads((out / "config.json").read_text())["dtype"] == dtype


@pytest.mark.parametrize("memory", ["512MiB", "1MiB"])
def test_gpt_oss(tmp_path, out, memory):
    state = {key: tensor.bfloat16() for key, tensor in tiny_models.state("gpt_oss").items()}
    save(quantised.packed_mxfp4(state), tmp_path / "source" / "model.safetensors")
    settings = {"dtype": "bfloat16", "quantization_config": {"quant_method": "mxfp4"}}
    save_json(CONFIGS["gpt_oss"] | settings, tmp_path / "source" / "config.json")
    shardflow.convert(tmp_path / "source", out, dequantize=True, memory=memory)
    assert_same(weights(out), quantised.unpacked_mxfp4(weights(tmp_path / "source")))


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2},
        {"layout": "vllm", "tp": 4},
        {"layout": "sglang", "tp": 2, "pp": 2},
        {"layout": "meta", "tp": 2},
        {"layout": "megatron", "tp": 2, "format": "torch"},
        {"layout": "transformers", "tp": 2},
        {"format": "dcp", "tp": 2, "dp_shard": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["block fp8", "gptq desc_act"])
def test_any_layout_in_the_same_pass(tmp_path, out, name, options):
    source = save_quantised(tmp_path / "source", SCHEMES[name], head_dim=16, rms_norm_eps=1e-5)
    plain = shardflow.convert(source, tmp_path / "plain", dequantize=True).dest
    in_two_steps = shardflow.convert(plain, tmp_path / "second", **options)
    at_once = shardflow.convert(source, out, dequantize=True, memory="1MiB", **options)
    assert [(file.name, file.size) for file in at_once.files if file.role == "weights"]
    assert shardflow.compare(out, in_two_steps.dest).equal
    assert shardflow.verify(out, against=source).comparison.bytes == at_once.verification.bytes


def test_transformers_dequantises_to_the_same_model(tmp_path, out):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    source = save_quantised(tmp_path / "source", BlockFp8(128), **sizes)
    shardflow.convert(source, out, dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(out).state_dict(), theirs.state_dict())


def test_load_gives_what_convert_writes(tmp_path, out):
    source = save_quantised(tmp_path / "source", SCHEMES["awq"])
    ranks = read_ranks(shardflow.convert(source, out, dequantize=True, tp=2))
    assert_same([shardflow.load(source, dequantize=True, tp=2, rank=rank) for rank in (0, 1)], ranks)


@pytest.mark.parametrize(
    ("name", "file", "contents"),
    [
        ("modelopt", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 16, "desc_act": False}),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, out, name, file, contents):
    source = save_quantised(tmp_path / "source", SCHEMES[name])
    save_json(CONFIG, source / "config.json")
    save_json(contents, source / file)
    shardflow.convert(source, out, dequantize=True)
    assert_same(weights(out), unpacked(SCHEMES[name], weights(source)))
    assert not (out / file).exists()


def test_a_nan_stays_one_and_is_reported(tmp_path, out):
    source = save_quantised(tmp_path / "source", SCHEMES["block fp8"])
    codes = weights(source)[f"{QUERY}.weight"].view(torch.uint8)
    codes[3, 5], codes[4, 6] = 0x7F, 0xFF
    result = shardflow.convert(edited(source, weight=codes.view(quantised.FP8)), out, dequantize=True)
    assert weights(out)[f"{QUERY}.weight"].isnan().nonzero().tolist() == [[3, 5], [4, 6]]
    assert result.verification.non_finite == {f"{QUERY}.weight": 2}


@pytest.mark.parametrize(
    ("name", "tensors", "words"),
    [
        ("block fp8", {"weight_scale_inv": None}, "it needs a weight_scale_inv"),
        (
            "block fp8",
            {"weight_scale_inv": torch.ones(4, 8)},
            r"would be .* \[8, 4\], but is float32 \[4, 8\]",
        ),
        ("block fp8", {"pre_quant_scale": torch.ones(64)}, "pre_quant_scale.* has no meaning in block FP8"),
        ("block fp8", {"weight_scale_inv": torch.full((8, 4), 1e4)}, "would overflow float16"),
        ("w4a16", {"weight_g_idx": torch.zeros(64).int()}, "weight_g_idx.* has no meaning"),
        ("w4a16", {"weight_shape": torch.tensor([128, 60])}, "weight_shape.* is not its matrix's shape"),
        ("gptq", {"g_idx": torch.arange(64).int() % 4}, "g_idx.* is not consecutive groups"),
        (
            "gptq desc_act",
            {"g_idx": torch.full((64,), 4).int()},
            "names a group that its matrix does not have",
        ),
        (
            "gptq desc_act",
            {"g_idx": torch.full((64,), -1).int()},
            "names a group that its matrix does not have",
        ),
    ],
)
def test_tensors_that_do_not_fit_the_scheme(tmp_path, out, name, tensors, words):
    source = edited(save_quantised(tmp_path / "source", SCHEMES[name]), **tensors)
    with pytest.raises(shardflow.RequestError, match=words):
        shardflow.convert(source, out, dequantize=True, dtype="float16")
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quant_method: .* found 'bitsandbytes'"),
        ("gptq", {"bits": 8}, "bits: .* found 8"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format: .* found 'marlin'"),
        ("awq", {"version": "gemv"}, "version: .* found 'gemv'"),
        ("modelopt", {"quant_algo": "W4A8_AWQ"}, "quant_algo: .* found 'W4A8_AWQ'"),
        ("w4a16", {"format": "marlin-24"}, "format: marlin-24"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("block fp8", {"weight_block_size": None}, "weight_block_size"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name_but_can_be_copied(tmp_path, out, name, changes, words):
    source = save_quantised(tmp_path / "source", SCHEMES[name])
    save_json(CONFIG | {"quantization_config": SCHEMES[name].settings | changes}, source / "config.json")
    for options in ({"dequantize": True}, {"tp": 2}):
        with pytest.raises(shardflow.RequestError, match=words):
            shardflow.convert(source, out, **options)
    assert any("can only be copied" in warning for warning in shardflow.inspect(source).warnings)
    shardflow.convert(source, out)
    assert_same(weights(out), weights(source))


def test_a_plain_source_draws_a_warning(llama, out):
    result = shardflow.convert(llama, out, dequantize=True)
    assert "--dequantize has no effect: no matrix is quantised" in result.warnings
    assert_same(weights(out), weights(llama))


@pytest.mark.parametrize("name", ["block fp8", "w4a16 asymmetric", "gptq", "modelopt"])
def test_compare_goes_by_value(tmp_path, name):
    source = save_quantised(tmp_path / "source", SCHEMES[name])
    plain = unpacked(SCHEMES[name], weights(source))
    save_json(CONFIG, tmp_path / "plain" / "config.json")
    save(plain, tmp_path / "plain" / "model.safetensors")
    assert shardflow.compare(source, tmp_path / "plain").equal
    plain[f"{QUERY}.weight"][7, 9] += 1
    save(plain, tmp_path / "plain" / "model.safetensors")
    (mismatch,) = shardflow.compare(tmp_path / "plain", source, memory="1MiB").mismatches
    assert (mismatch.key, mismatch.values.count, mismatch.values.first) == (f"{QUERY}.weight", 1, (7, 9))
