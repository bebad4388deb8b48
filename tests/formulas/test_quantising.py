"""--quantize against compressed-tensors' arithmetic, and transformers' loader."""

import json

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import shardflow
from shardflow.planning.quantising import LOADED_TYPES
from tests.checkpoints import assert_same, distinct, llama_state, read, read_ranks, save, save_llama
from tests.families.tiny import logits_of, tiny_model
from tests.oracles import tiny_models
from tests.oracles.adapters import trained
from tests.oracles.quantised import CONFIG, FP8, SCHEMES, BlockFp8, is_linear, unpacked

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CHOICES = {"fp8-block": BlockFp8(128), "fp8-channel": SCHEMES["fp8 per channel"]}
SIZES = CONFIG | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 1}
DOWN = "model.layers.0.mlp.down_proj.weight"


def weights(folder):
    return read(folder / "model.safetensors")


def saved(folder, state=None, **changes):
    return save_llama(folder, state or llama_state(SIZES | changes, torch.bfloat16), **SIZES | changes)


def by_the_library(state, choice):
    """In float32, from scales as they are stored."""
    is_block, tensors = choice == "fp8-block", {}
    fields = {"strategy": "block", "block_structure": [128, 128]} if is_block else {"strategy": "channel"}
    arguments = QuantizationArgs(num_bits=8, type="float", **fields)
    for key, tensor in state.items():
        if not is_linear(key, tensor):
            tensors[key] = tensor
            continue
        values, window = tensor.float(), (128, 128) if is_block else (1, tensor.shape[1])
        highest, lowest = (
            sign * torch.max_pool2d(sign * values[None], window, ceil_mode=True)[0] for sign in (1, -1)
        )
        scales = calculate_qparams(lowest, highest, arguments)[0].to(
            torch.float32 if is_block else torch.bfloat16
        )
        tensors[key] = quantize(values, scales.float(), None, arguments, dtype=FP8)
        tensors[f"{key}_scale_inv" if is_block else f"{key}_scale"] = scales
    return tensors


@pytest.mark.parametrize("memory", ["512MiB", "1MiB"])
@pytest.mark.parametrize(
    "changes", [{}, {"hidden_size": 192, "intermediate_size": 328}], ids=["whole", "partial"]
)
@pytest.mark.parametrize("choice", CHOICES)
def test_as_compressed_tensors_quantises(tmp_path, out, choice, changes, memory):
    source = saved(tmp_path / "source", **changes)
    result = shardflow.convert(source, out, quantize=choice, memory=memory)
    assert_same(weights(out), by_the_library(weights(source), choice))
    assert any("are partial" in text for text in result.warnings) == (bool(changes) and choice == "fp8-block")
    assert shardflow.verify(out, against=source).comparison == result.verification

    back = unpacked(BlockFp8(128), weights(out), torch.float32) if choice == "fp8-block" else None
    errors = result.verification.quantisation_error
    assert list(errors.values()) == sorted(errors.values(), reverse=True)
    assert set(errors) == {key for key, tensor in weights(source).items() if is_linear(key, tensor)}
    original = weights(source)[DOWN].float()
    values = back[DOWN] if back else weights(out)[DOWN].float() * weights(out)[f"{DOWN}_scale"].float()
    assert errors[DOWN] == pytest.approx(float((values - original).norm() / original.norm()), abs=1e-5)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("kind", LOADED_TYPES)
def test_transformers_loads_the_release(tmp_path, out, kind, choice):
    model = tiny_model(kind).bfloat16()
    model.save_pretrained(source := tmp_path / "source")
    result = shardflow.convert(source, out, quantize=choice)
    changed = list(result.verification.quantisation_error)
    spared = (
        "embed",
        "lm_head",
        "norm",
        "vision",
        "visual",
        "projector",
        ".gate.",
        "expert_gate",
        "in_proj_a",
        "in_proj_b",
    )
    assert changed
    assert not [key for key in changed if any(name in key for name in spared)]

    loaded, report = type(model).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    plain = shardflow.convert(out, tmp_path / "plain", dequantize=True).dest
    expected = logits_of(type(model).from_pretrained(plain)).float()
    # compressed-tensors quantises the activations too.
    assert (logits_of(loaded).float() - expected).norm() <= expected.norm() * (
        0.1 if choice == "fp8-channel" else 0
    )
    assert (expected - logits_of(model).float()).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize(
    ("choice", "field"), [("fp8-block", "modules_to_not_convert"), ("fp8-channel", "ignore")]
)
def test_the_config_lists_what_is_left_alone(tmp_path, out, choice, field):
    source = saved(tmp_path / "source")
    shardflow.convert(source, out, quantize=choice, keep_dtype=["*.down_proj.weight"])
    assert json.loads((out / "config.json").read_text())["quantization_config"][field] == [
        "lm_head",
        "model.embed_tokens",
        "model.layers.0.input_layernorm",
        "model.layers.0.mlp.down_proj",
        "model.layers.0.post_attention_layernorm",
        "model.norm",
    ]
    assert torch.equal(weights(out)[DOWN], weights(source)[DOWN])
    shardflow.verify(out, against=source)


@pytest.mark.parametrize(
    ("choice", "options"),
    [
        ("fp8-block", {"tp": 2}),
        ("fp8-block", {"layout": "vllm", "tp": 4}),
        ("fp8-channel", {"layout": "transformers", "tp": 2}),
    ],
    ids=str,
)
def test_quantising_ranks_is_splitting_the_quantised_model(tmp_path, out, choice, options):
    source = saved(tmp_path / "source")
    whole = shardflow.convert(source, tmp_path / "whole", quantize=choice).dest
    expected = read_ranks(shardflow.convert(whole, tmp_path / "split", **options))
    assert_same(
        read_ranks(shardflow.convert(source, out, quantize=choice, memory="4MiB", **options)), expected
    )
    assert_same(shardflow.load(source, quantize=choice, rank=1, **options), expected[1])
    shardflow.verify(out, against=source)


def test_all_formulas_in_one_pass(tmp_path, out):
    """Against separate passes in float64, which round nothing."""
    plain = saved(tmp_path / "plain")
    first = shardflow.convert(plain, tmp_path / "first", quantize="fp8-channel").dest
    second = saved(
        tmp_path / "second",
        {key: distinct(key + "2", each.shape, each.dtype) for key, each in weights(plain).items()},
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    trained(model, target_modules="all-linear", use_dora=True).save_pretrained(
        adapter := tmp_path / "adapter"
    )
    steps = [{"dequantize": True}, {"average_with": second}, {"adapter": adapter}]
    source = first
    for number, step in enumerate(steps):
        source = shardflow.convert(source, tmp_path / str(number), dtype="float64", **step).dest
    last = {"quantize": "fp8-block", "layout": "vllm", "tp": 2, "dtype": "bfloat16"}
    expected = read_ranks(shardflow.convert(source, tmp_path / "last", **last))
    result = shardflow.convert(first, out, **steps[0], **steps[1], **steps[2], **last)
    assert_same(read_ranks(result), expected)
    assert [text.split()[0] for text in result.verification.formulas] == [
        "dequantised",
        "averaged",
        "merged",
        "quantised",
    ]
    shardflow.verify(out, against=first)


@pytest.mark.parametrize("choice", CHOICES)
def test_zeros_stay_zeros(tmp_path, out, choice):
    state = llama_state(SIZES, torch.bfloat16)
    state[DOWN][:128] = 0
    shardflow.convert(saved(tmp_path / "source", state), out, quantize=choice)
    assert not unpacked(CHOICES[choice], weights(out))[DOWN][:128].any()


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_what_is_not_finite_is_refused(tmp_path, out, value):
    state = llama_state(SIZES, torch.bfloat16)
    state[DOWN][200, 300] = value
    with pytest.raises(shardflow.RequestError, match=f"cannot quantise {DOWN}: it holds NaN, infinity"):
        shardflow.convert(saved(tmp_path / "source", state), out, quantize="fp8-block")
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tp": 4}, "quantised blocks of 128 rows do not divide by 4"),
        ({"layout": "meta"}, "quantised weights go only to"),
        ({"layout": "vllm", "keep_dtype": ["*.k_proj.weight"]}, "qkv_proj.weight: it is loaded as one"),
        ({"keep_dtype": ["nothing"]}, "--keep-dtype nothing matches no key"),
    ],
)
def test_refusals(tmp_path, out, options, words):
    source = saved(tmp_path / "source", intermediate_size=256, num_key_value_heads=4)
    with pytest.raises(shardflow.RequestError, match=words):
        shardflow.convert(source, out, quantize="fp8-block", **options)


def test_without_a_config_nothing_tells_the_linear_layers(tmp_path, out):
    with pytest.raises(shardflow.RequestError, match="needs a config that transformers knows"):
        shardflow.convert(save({"w": torch.ones(4, 4)}, tmp_path / "m.pt"), out, quantize="fp8-block")


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "deepseek_v32"])
def test_transformers_finds_every_scale_where_it_keeps_the_weights_quantised(
    tmp_path, out, monkeypatch, kind
):
    """As on a GPU, where it replaces only some modules. DeepSeek-V3.2 keeps some in float32."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    (model := tiny_model(kind).bfloat16()).save_pretrained(source := tmp_path / "source")
    result = shardflow.convert(source, out, quantize="fp8-block")
    assert any("no test has loaded" in text for text in result.warnings) == (kind not in LOADED_TYPES)
    loaded, report = type(model).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert any(parameter.dtype == FP8 for parameter in loaded.parameters())


@pytest.mark.parametrize(
    ("kind", "words"), [("falcon", "no plain nn.Linear"), ("granitemoe", "stacked experts")]
)
def test_what_transformers_would_load_without_its_scales_is_refused(tmp_path, out, kind, words):
    tiny_model(kind).bfloat16().save_pretrained(tmp_path / "source")
    with pytest.raises(shardflow.RequestError, match=words):
        shardflow.convert(tmp_path / "source", out, quantize="fp8-block")


def test_a_trainers_stacked_experts_need_the_saved_names(tmp_path, out):
    source = tiny_models.folder(tmp_path, "qwen3_moe", stacked=True)
    with pytest.raises(shardflow.RequestError, match="--layout hf writes a key for each expert"):
        shardflow.convert(source, out, quantize="fp8-channel")
    shardflow.convert(source, out, quantize="fp8-channel", layout="hf")
    assert "model.layers.0.mlp.experts.3.up_proj.weight_scale" in weights(out)


def test_sparing_a_part_of_what_vllm_fuses_draws_a_warning(tmp_path, out):
    def warnings(glob):
        return shardflow.convert(
            saved(tmp_path / "source"), out, quantize="fp8-block", keep_dtype=glob, dry_run=True
        ).warnings

    assert "vLLM cannot load this" in warnings("*.k_proj.weight")[0]
    assert not warnings("*.[qkv]_proj.weight")
