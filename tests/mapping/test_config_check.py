"""Weights against their config. transformers' own `from_pretrained` says whether a release is the model."""

import json
import re
import socket
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow
from benchmarks.hollow import save_without_values
from shardflow.models.skeleton import Skeleton, misfit
from shardflow.schema.summaries import describe_conversion, describe_inspection
from tests.checkpoints import LLAMA, assert_same, llama_state, read, read_ranks, save, save_json, save_llama
from tests.oracles import any_type

NOT_CHECKED = "not checked against a config"
CLASSES = {
    "t5": "T5ForConditionalGeneration",
    "gemma3_text": "Gemma3ForCausalLM",
    "llama": "LlamaForCausalLM",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return {kind: any_type.save(root / kind, kind, name) for kind, name in CLASSES.items()}


def weights(folder):
    return read(folder / "model.safetensors")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def variant(base, folder, state=None, **changes):
    save(weights(base) if state is None else state, folder / "model.safetensors")
    save_json(config_of(base) | changes, folder / "config.json")
    return folder


def prefixed(state, prefix):
    return {prefix + key: tensor for key, tensor in state.items()}


def assert_loads_as(release, base):
    model_class = getattr(transformers, config_of(base)["architectures"][0])
    model, info = model_class.from_pretrained(release, output_loading_info=True)
    assert not info["missing_keys"]
    assert_same(model.state_dict(), model_class.from_pretrained(base).state_dict())


def refusal(source, out, **options):
    """`convert`, `load` and `inspect` must agree."""
    with pytest.raises(shardflow.RequestError) as caught:
        shardflow.convert(source, out, **options)
    assert not out.exists()
    with pytest.raises(shardflow.RequestError):
        shardflow.load(source, **options)
    found = shardflow.inspect(source, **options)
    assert found.config_check.verdict == "does not fit"
    assert set(caught.value.problems) | set(caught.value.advice.splitlines()) <= set(found.problems)
    return str(caught.value)


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("names", ["on disk", "live"])
def test_a_model_fits_under_either_of_its_names(bases, tmp_path, out, kind, names):
    base = bases[kind]
    state = (
        getattr(transformers, CLASSES[kind]).from_pretrained(base).state_dict() if names == "live" else None
    )
    result = shardflow.convert(variant(base, tmp_path / "m", state), out)
    assert (result.config_check.verdict, result.warnings) == ("fits", ())
    assert json.loads((out / "model.shardflow.json").read_text())["config_check"]["verdict"] == "fits"
    assert_loads_as(out, base)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("llama", "LlamaModel"),
        ("llama", "LlamaForQuestionAnswering"),
        ("qwen3", "Qwen3ForSequenceClassification"),
        ("qwen3_moe", "Qwen3MoeForTokenClassification"),
        ("bert", "BertForMaskedLM"),
        ("whisper", "WhisperForCausalLM"),
        ("falcon_h1", "FalconH1ForCausalLM"),
        ("xlstm", "xLSTMModel"),
    ],
)
@pytest.mark.parametrize("stated", [True, False])
def test_any_head_fits_as_saved_also_without_architectures(tmp_path, out, kind, name, stated):
    base = any_type.save(tmp_path / "base", kind, name)
    source = base if stated else variant(base, tmp_path / "m", architectures=None)
    assert shardflow.convert(source, out).config_check.verdict == "fits"
    assert_loads_as(out, base)
    assert shardflow.verify(out, against=source).comparison.tensors == len(weights(base))


def test_a_type_that_is_saved_under_names_like_metas_keeps_its_config(tmp_path):
    folder = save_without_values(tmp_path / "m", "mistral_large4", "MistralLarge4ForConditionalGeneration")
    found = shardflow.inspect(folder)
    assert (found.source.layout, found.config_check.verdict) == ("hf", "fits")


def test_a_classifier_needs_its_head(tmp_path, out):
    base = any_type.save(tmp_path / "base", "llama", "LlamaForSequenceClassification")
    state = {key: tensor for key, tensor in weights(base).items() if key != "score.weight"}
    assert "score.weight: missing" in refusal(variant(base, tmp_path / "a", state), out)
    more = variant(base, tmp_path / "b", id2label=dict(enumerate("abc")))
    assert "score.weight: expected [3, 32], found [2, 32]" in refusal(more, out)


def test_a_prefix_that_transformers_takes_off_itself_is_no_misfit(bases, tmp_path, out):
    file = save({"state_dict": prefixed(weights(bases["gemma3_text"]), "model.")}, tmp_path / "last.ckpt")
    shardflow.convert(file, out, model=bases["gemma3_text"])
    assert_loads_as(out, bases["gemma3_text"])


@pytest.mark.parametrize(
    ("kind", "prefix"),
    [("t5", "model"), ("t5", "net.backbone"), ("gemma3_text", "llm"), ("llama", "model"), ("llama", "llm")],
)
def test_a_lightning_file_is_refused_with_the_prefix_that_mends_it(bases, tmp_path, out, kind, prefix):
    base = bases[kind]
    file = save({"epoch": 1, "state_dict": prefixed(weights(base), f"{prefix}.")}, tmp_path / "last.ckpt")
    for options in ({}, {"drop": "*norm*"}):  # a rule that has nothing to do with it is no excuse
        assert f"under `{prefix}`: give --select {prefix}." in refusal(file, out, model=base, **options)
    shardflow.convert(file, out, model=base, select=prefix)
    assert_loads_as(out, base)


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_the_file_of_torchs_tutorial_gives_the_model(bases, tmp_path, out, kind):
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 0.1}]}
    saved = {"epoch": 3, "model_state_dict": weights(bases[kind]), "optimizer_state_dict": optimizer}
    shardflow.convert(file := save(saved, tmp_path / "run.pt"), out, model=bases[kind])
    assert_loads_as(out, bases[kind])
    assert shardflow.verify(out, against=file).comparison.tensors


@pytest.mark.parametrize(
    "rules",
    [{"select": "model_state_dict"}, {"rename": r"^model_state_dict\.="}, {"rename": r"^[^.]+\.="}],
    ids=str,
)
def test_rules_that_take_off_such_a_container_themselves_still_work(tmp_path, out, rules):
    file = save({"model_state_dict": {"fc.weight": torch.ones(2)}}, tmp_path / "run.pt")
    assert list(read_ranks(shardflow.convert(file, out, **rules))[0]) == ["fc.weight"]


def test_the_segments_of_all_of_torchs_wrappers_are_removed(bases, tmp_path, out):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import _CHECKPOINT_WRAPPED_MODULE
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    inner = f"transformer.h.0.{FSDP_WRAPPED_MODULE}.{_CHECKPOINT_WRAPPED_MODULE}."
    state = {key.replace("transformer.h.0.", inner): tensor for key, tensor in weights(bases["gpt2"]).items()}
    state = prefixed(state, f"_orig_mod.module.{FSDP_WRAPPED_MODULE}._fpw_module.")
    shardflow.convert(variant(bases["gpt2"], tmp_path / "m", state), out)
    assert_loads_as(out, bases["gpt2"])


@pytest.mark.parametrize("wrapper", ["", "module.", "_orig_mod."])
def test_a_name_that_is_the_models_own_is_left(tmp_path, out, wrapper):
    state = {"encoder.module.weight": torch.ones(2), "layers.0.mlp.gate_projs": torch.ones(3)}
    base = save(state, tmp_path / "base" / "model.safetensors").parent
    save_json({"model_type": "of_our_own"}, base / "config.json")
    file = save(prefixed(state, wrapper), tmp_path / "run.pt")
    assert_same(read_ranks(shardflow.convert(file, out, model=base)), [state])
    assert shardflow.verify(out, against=file).comparison.tensors == 2


def without(state, part):
    return {key: tensor for key, tensor in state.items() if part not in key}


def test_missing_layers_and_towers_are_refused(bases, tmp_path, out):
    half = variant(bases["gemma3_text"], tmp_path / "a", without(weights(bases["gemma3_text"]), "layers.1."))
    assert "model.layers.1.mlp.up_proj.weight: missing" in refusal(half, out)
    blind = variant(bases["qwen3_vl"], tmp_path / "b", without(weights(bases["qwen3_vl"]), "visual"))
    assert "model.visual.patch_embed.proj.weight: missing" in refusal(blind, out)


def test_a_missing_expert_is_refused(bases, tmp_path, out):
    state = without(weights(bases["deepseek_v3"]), "experts.3.down_proj")
    assert "experts.down_proj: expected [4, " in refusal(
        variant(bases["deepseek_v3"], tmp_path / "m", state), out
    )


def test_a_grown_vocabulary_is_refused(bases, tmp_path, out):
    state = weights(bases["gpt2"]) | {"transformer.wte.weight": torch.ones(99, 32)}
    assert "wte.weight: expected [96, 32], found [99, 32]" in refusal(
        variant(bases["gpt2"], tmp_path / "m", state), out
    )


def test_a_reward_model_is_no_causal_model_but_a_value_head_is_only_a_warning(bases, tmp_path, out):
    base, head = bases["deepseek_v3"], {"v_head.weight": torch.ones(1, 32)}
    reward = variant(base, tmp_path / "a", without(weights(base), "lm_head") | head)
    assert "lm_head.weight: missing\n  not expected: v_head.weight" in refusal(reward, out)
    (warning,) = shardflow.convert(variant(base, tmp_path / "b", weights(base) | head), out).warnings
    assert warning.endswith(": v_head.weight")
    assert_loads_as(out, base)


@pytest.mark.parametrize(
    "rules",
    [
        {"drop": "decoder.*"},
        {"select": "encoder"},
        {"rename": r"^encoder\.=first."},
        {"default_remap": False},
    ],
    ids=str,
)
def test_a_misfit_that_the_user_made_is_a_warning(bases, tmp_path, out, rules):
    result = shardflow.convert(
        variant(bases["t5"], tmp_path / "m", prefixed(weights(bases["t5"]), "module.")), out, **rules
    )
    assert result.config_check.verdict == "does not fit"
    assert any(
        warning.startswith("after your key rules, the weights do not fit") for warning in result.warnings
    )


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_config_with_code_of_its_own_is_not_checked_where_it_does_not_fit(bases, tmp_path, out, kind):
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    assert shardflow.inspect(variant(bases[kind], tmp_path / "a", **code)).config_check.verdict == "fits"
    source = variant(bases[kind], tmp_path / "b", state := without(weights(bases[kind]), ".1."), **code)
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    result = shardflow.convert(source, out)
    assert (result.config_check.verdict, result.warnings[0].startswith(NOT_CHECKED)) == (NOT_CHECKED, True)
    assert_same(read_ranks(result), [state])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_plain_layout_skips_the_check(bases, tmp_path, out, kind):
    source = variant(bases[kind], tmp_path / "m", state := without(weights(bases[kind]), ".1."))
    result = shardflow.convert(source, out, layout="plain")
    assert (result.config_check.verdict, list(result.left_behind)) == (NOT_CHECKED, ["config.json"])
    assert_same(read_ranks(result), [state])


def test_an_unknown_type_is_held_against_the_weights_of_its_base(bases, tmp_path, out):
    base, state = variant(bases["gpt2"], tmp_path / "base", model_type="of_our_own"), weights(bases["gpt2"])
    assert "ln_f.bias: missing" in refusal(save(without(state, "ln_f"), tmp_path / "a.pt"), out, model=base)
    assert "--select net" in refusal(save({"net": state}, tmp_path / "b.pt"), out, model=base)
    check = shardflow.convert(save(state, tmp_path / "c.pt"), out, model=base).config_check
    assert str(check) == f"fits: keys and shapes of the weights in {base}"


def test_what_could_not_be_checked_says_so_everywhere(bases, tmp_path, out):
    source = variant(bases["gpt2"], tmp_path / "m", model_type="of_our_own")
    result, said = shardflow.convert(source, out, model=source), f"{NOT_CHECKED}: transformers"
    assert said in describe_conversion(result)
    assert said in describe_inspection(shardflow.inspect(source))
    assert json.loads((out / "model.shardflow.json").read_text())["config_check"]["verdict"] == NOT_CHECKED
    assert shardflow.inspect(save(weights(source), tmp_path / "bare.pt")).config_check.verdict == NOT_CHECKED


def test_ranks_of_a_layout_file_are_checked_as_a_whole(bases, tmp_path, out):
    options = {"layout": "deployments/layouts/gpt2.yaml", "tp": 2}
    assert shardflow.convert(bases["gpt2"], out, **options).config_check.verdict == "fits"
    assert shardflow.inspect(out).config_check.verdict == "fits"
    longer = save_json(config_of(out) | {"n_layer": 3}, tmp_path / "longer.json")
    assert "h.2.ln_1.weight: missing" in refusal(out, tmp_path / "again", model=longer)


def quantised(state, scheme):
    """Each scheme's containers in place of the matrices inside the layers."""
    packed = {}
    for key, tensor in state.items():
        module, scale = key.removesuffix(".weight"), torch.ones(1, 1)
        if not key.endswith("_proj.weight"):
            packed[key] = tensor
        elif scheme == "gptq":
            packed |= {
                f"{module}.{name}": torch.ones(4, 4, dtype=torch.int32) for name in ("qweight", "qzeros")
            }
            packed[f"{module}.scales"] = scale
        elif scheme == "fp8":
            packed |= {key: tensor.to(torch.float8_e4m3fn), f"{key}_scale_inv": scale}
        else:
            packed |= {key: torch.ones(8, 1, dtype=torch.uint8), f"{key}.absmax": scale}
    return packed


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "deepseek_v3"])
@pytest.mark.parametrize("scheme", ["gptq", "fp8", "bitsandbytes"])
def test_quantised_containers_stand_for_their_matrices(bases, tmp_path, out, kind, scheme):
    base, stated = bases[kind], {"quantization_config": {"quant_method": scheme}}
    state = quantised(weights(base), scheme)
    short = variant(base, tmp_path / "a", without(state, "1.self_attn.o_proj"), **stated)
    assert "layers.1.self_attn.o_proj.weight: missing" in refusal(short, out)
    assert "has no quantization_config" in refusal(save(state, tmp_path / "q.safetensors"), out, model=base)
    result = shardflow.convert(variant(base, tmp_path / "b", state, **stated), out)
    assert (result.config_check.verdict, result.warnings) == ("fits", ())


@pytest.mark.parametrize(
    ("kind", "scheme", "lost", "fault"),
    [
        ("llama", "fp8", r"1.mlp.down_proj.weight$", "layers.1.mlp.down_proj.weight: missing"),
        ("llama", "gptq", r"1.mlp.down_proj.qweight", "layers.1.mlp.down_proj.weight: missing"),
        ("gemma3_text", "fp8", r"layers.1.*scale", "7 quantised tensors without scales"),
        ("deepseek_v3", "gptq", r"experts.3.", "experts.down_proj: expected"),
        ("deepseek_v3", "gptq", r"experts.1.up_proj", "experts.gate_up_proj: expected"),
        ("deepseek_v3", "bitsandbytes", r"experts.[0-9].up_proj", "experts.gate_up_proj: expected"),
    ],
)
def test_a_part_of_a_container_does_not_stand_for_the_whole(bases, tmp_path, out, kind, scheme, lost, fault):
    state = {key: t for key, t in quantised(weights(bases[kind]), scheme).items() if not re.search(lost, key)}
    assert fault in refusal(variant(bases[kind], tmp_path / "m", state, quantization_config={"bits": 4}), out)


def test_stacked_experts_may_be_packed_in_blocks(tmp_path, out):
    base, stated = any_type.save(tmp_path / "base", "gpt_oss", "GptOssForCausalLM"), {"quant_method": "mxfp4"}
    state = weights(base)
    for key in [key for key in state if key.endswith("_proj")]:
        del state[key]
        state |= {f"{key}_{part}": torch.ones(4, 2, 16, dtype=torch.uint8) for part in ("blocks", "scales")}
    short = variant(
        base, tmp_path / "a", without(state, "1.mlp.experts.down_proj_blocks"), quantization_config=stated
    )
    assert "layers.1.mlp.experts.down_proj: missing" in refusal(short, out)
    assert (
        shardflow.convert(variant(base, tmp_path / "b", state, quantization_config=stated), out).warnings
        == ()
    )


def test_experts_with_a_gap_in_their_numbers_are_refused(bases, tmp_path, out):
    state = {key.replace("experts.0.", "experts.9."): t for key, t in weights(bases["deepseek_v3"]).items()}
    assert "gaps among its parts" in refusal(variant(bases["deepseek_v3"], tmp_path / "m", state), out)


def test_an_encoder_may_lack_its_pooler_as_trocrs_does(tmp_path, out):
    parts = [any_type.tiny_config(kind) for kind in ("vit", "trocr")]
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    transformers.VisionEncoderDecoderModel(config).save_pretrained(base := tmp_path / "base")
    (warning,) = shardflow.convert(
        variant(base, tmp_path / "m", without(weights(base), "pooler")), out
    ).warnings
    assert warning.endswith("do without them: encoder.pooler.dense.weight, encoder.pooler.dense.bias")


def test_a_tensor_under_two_names_is_warned_of(bases, tmp_path, out):
    source = variant(bases["gpt2"], tmp_path / "m", weights(bases["gpt2"]) | {"ln_f.bias": torch.ones(32)})
    assert shardflow.convert(source, out).warnings == (
        "there under two names, of which a loader keeps only one: ln_f.bias",
    )


def test_two_keys_that_load_into_different_tensors_are_not_one_tensor():
    """Pixio's backbone has two norms, and each is loaded under a new name."""
    names = {"encoder.norm": "norm", "norm": "inner.norm"}
    skeleton = Skeleton("a model", {"norm": (4,), "inner.norm": (4,)}, own_name=names.get)
    found = misfit(skeleton, {"encoder.norm": (4,), "norm": (4,)})
    assert (found.size, found.twice) == ((0, 0), [])


def test_sentence_transformers_needs_no_head_whatever_its_config_names(tmp_path, out):
    base = any_type.save(tmp_path / "base", "mpnet", "MPNetModel")
    source = variant(base, tmp_path / "m", architectures=["MPNetForMaskedLM"])
    assert "lm_head.dense.weight: missing" in refusal(source, out)
    save_json([{"path": ""}], source / "modules.json")
    assert "fits: keys and shapes of MPNetModel" in str(shardflow.convert(source, out).config_check)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_quantised_config_over_plain_weights_is_refused(bases, tmp_path, out, kind):
    config = save_json(
        config_of(bases[kind]) | {"quantization_config": {"quant_method": "awq"}}, tmp_path / "c.json"
    )
    assert "but the weights are not quantised" in refusal(bases[kind], out, model=config)


@pytest.mark.parametrize("described", [None, "llama", "gpt2"])
def test_the_empty_parameters_of_zero_3_are_never_published(bases, tmp_path, out, described):
    empty = {key: torch.empty(0) for key in weights(bases[described or "gpt2"])}
    folder = tmp_path / "global_step1"
    for rank in range(2):
        file = save(
            {"module": empty, "ds_version": "0.18"},
            folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt",
        )
        save({"flat": torch.ones(4)}, folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    options = {"model": bases[described]} if described else {}
    for source, more in ((file, {}), (file, {"layout": "plain"}), (folder, {})):
        with pytest.raises(
            shardflow.RequestError, match=r"(?s)ZeRO-3.*Name the folder|holds no master weights"
        ):
            shardflow.convert(source, out, **options, **more)


def test_an_adapter_beside_its_base_is_said_to_be_another_model(llama, out):
    save({"q_proj.lora_A.weight": torch.ones(2, 32)}, llama / "adapter_model.safetensors")
    save_json({"peft_type": "LORA"}, llama / "adapter_config.json")
    assert any(
        "another model" in each and "--adapter" in each for each in shardflow.convert(llama, out).warnings
    )
    assert not list(out.glob("adapter*"))


def test_a_scaling_added_to_a_newer_config_is_read_as_transformers_reads_it(tmp_path, out):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    source = save_llama(
        tmp_path / "m", rope_parameters={"rope_type": "default", "rope_theta": 5e5}, rope_scaling=scaling
    )
    assert transformers.AutoConfig.from_pretrained(source).rope_parameters["rope_type"] == "yarn"
    with pytest.raises(shardflow.RequestError, match="yarn"):
        shardflow.convert(source, out, layout="meta")


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bark"},  # importing it fetches an attention kernel
        {"model_type": "gpt2", "attn_implementation": "owner/kernel", "_attn_implementation": "owner/kernel"},
        {"model_type": "dpt", "backbone": "owner/model", "use_pretrained_backbone": True},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_config_makes_nothing_be_downloaded(tmp_path, monkeypatch, config):
    asked = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *place, **options: asked.append(place) or [])
    save({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    save_json(config, tmp_path / "config.json")
    assert (shardflow.inspect(tmp_path).config_check.verdict != "fits", asked) == (True, [])


def test_a_family_with_a_table_never_imports_transformers(tmp_path):
    classifier = {"architectures": ["LlamaForSequenceClassification"]}
    folders = [
        save_llama(tmp_path / "a"),
        save_llama(tmp_path / "b", quantised(llama_state(), "gptq"), quantization_config={"bits": 4}),
        save_llama(tmp_path / "c", llama_state() | {"score.weight": torch.ones(2, 32)}, **classifier),
        save_llama(tmp_path / "d", prefixed(llama_state(), "llm.")),
    ]
    program = "import shardflow, sys; list(map(shardflow.inspect, sys.argv[1:])); print(*sys.modules)"
    imported = subprocess.run(
        [sys.executable, "-c", program, *folders], capture_output=True, text=True, check=True
    )
    assert {"transformers", "torch"}.isdisjoint(imported.stdout.split())


_VALUES = st.sampled_from(
    [None, True, -1, 0, 3, 10**12, 0.5, "", "x", [], ["x"], [1], {}, {"x": 1}, {"__float__": []}]
)
_FIELDS = [
    "architectures",
    "auto_map",
    "quantization_config",
    "id2label",
    "num_labels",
    "n_layer",
    "n_embd",
    "dtype",
]


@settings(max_examples=80)
@given(
    kind=st.sampled_from(["gpt2", "llama"]),
    changes=st.dictionaries(st.sampled_from(_FIELDS), _VALUES, max_size=3),
)
def test_any_config_gives_a_verdict_or_our_own_error(bases, tmp_path, kind, changes):
    config = (
        (LLAMA | {"architectures": ["LlamaForTokenClassification"]})
        if kind == "llama"
        else config_of(bases[kind])
    )
    save_json(config | changes, tmp_path / "config.json")
    safetensors.torch.save_file(
        llama_state() if kind == "llama" else weights(bases[kind]), tmp_path / "model.safetensors"
    )
    try:
        assert shardflow.inspect(tmp_path).config_check.detail
    except shardflow.RequestError as error:
        assert "config.json" in error.headline  # noqa: PT017
