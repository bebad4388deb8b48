"""Adapters that would give a wrong model without any error, if they were merged as they look."""

import json

import pytest
import torch
import transformers

import shardflow
from tests.checkpoints import read, save, save_json
from tests.families.tiny import logits_of, tiny_model
from tests.formulas.test_adapters import QUERY, TIED, prepared
from tests.oracles.adapters import trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WEIGHTS = "adapter_model.safetensors"


def edit(path, **changes):
    save_json(json.loads(path.read_text()) | changes, path)


def merged_like_the_trained(tmp_path, model, **settings):
    model.save_pretrained(base := tmp_path / "base")
    (adapted := trained(model, **settings).eval()).save_pretrained(tmp_path / "adapter")
    shardflow.convert(base, tmp_path / "out", adapter=tmp_path / "adapter")
    found, report = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    tokens = torch.tensor([[5, 90, 48, 7]])
    torch.testing.assert_close(found(input_ids=tokens)[0], adapted(input_ids=tokens)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("copied", ["cls", "decoder", "word_embeddings"])
def test_a_trained_copy_around_a_tied_tensor_unties_it(tmp_path, copied):
    model = tiny_model("bert", "BertForMaskedLM")
    merged_like_the_trained(tmp_path, model, target_modules=["query"], modules_to_save=[copied])


def test_an_adapter_of_a_model_without_a_head(tmp_path):
    merged_like_the_trained(tmp_path, tiny_model("llama", "LlamaModel"), **QUERY)


def t5():
    config = transformers.T5Config(vocab_size=97, d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config)


def test_t5_cannot_be_untied(tmp_path):
    with pytest.raises(shardflow.RequestError, match="this model's config cannot say just that"):
        merged_like_the_trained(tmp_path, t5(), target_modules=["q"], modules_to_save=["lm_head"])


def test_flan_t5_keeps_its_own_head(tmp_path, out):
    t5().save_pretrained(base := tmp_path / "base")
    edit(base / "config.json", tie_word_embeddings=False, scale_decoder_outputs=False)
    state = {key: each.clone() for key, each in read(base / "model.safetensors").items()}
    save(state | {"lm_head.weight": (head := torch.randn(97, 16))}, base / "model.safetensors")
    model = transformers.T5ForConditionalGeneration.from_pretrained(base)
    trained(model, target_modules=["q"]).save_pretrained(tmp_path / "adapter")
    for name, options in {"names": {"layout": "hf"}, "merged": {"adapter": tmp_path / "adapter"}}.items():
        shardflow.convert(base, out / name, **options)
        loaded = transformers.T5ForConditionalGeneration.from_pretrained(out / name)
        assert torch.equal(loaded.lm_head.weight, head)
        assert torch.equal(loaded.shared.weight, state["shared.weight"])


@pytest.mark.parametrize("version", ["0.18.1", None])
def test_square_experts_of_an_older_peft(tmp_path, out, version):
    """It stored the factors of the transposed update."""
    settings = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}
    model, base, adapter = prepared(tmp_path, "olmoe", {"intermediate_size": 32}, settings, torch.float32)
    shardflow.convert(base, tmp_path / "new", adapter=adapter)
    experts, state = model.config.num_experts, read(adapter / WEIGHTS)
    old = {}
    for key in (key for key in state if ".lora_A." in key):
        a, b = state[key], state[other := key.replace("lora_A", "lora_B")]
        old[key] = b.unflatten(1, (-1, experts)).permute(2, 1, 0).flatten(0, 1).contiguous()
        old[other] = a.unflatten(0, (experts, -1)).permute(2, 1, 0).flatten(1).contiguous()
    save(old, adapter / WEIGHTS)
    edit(adapter / "adapter_config.json", peft_version=version)
    shardflow.convert(base, out, adapter=adapter)
    expected, found = (logits_of(type(model).from_pretrained(each)) for each in (tmp_path / "new", out))
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


def without(adapter, word):
    save(
        {key: each.clone() for key, each in read(adapter / WEIGHTS).items() if word not in key},
        adapter / WEIGHTS,
    )


def test_a_missing_copy_is_refused_and_a_missing_layer_draws_a_warning(tmp_path, out):
    _, base, adapter = prepared(tmp_path, settings=QUERY | {"modules_to_save": ["lm_head"]})
    assert not shardflow.convert(base, out, adapter=adapter, dry_run=True).warnings
    without(adapter, "layers.1.")
    (warning,) = shardflow.convert(base, out, adapter=adapter, dry_run=True).warnings
    assert "targets model.layers.1.self_attn.q_proj.weight" in warning
    without(adapter, "lm_head")
    with pytest.raises(shardflow.RequestError, match=r"lm_head\.weight: it is among modules_to_save"):
        shardflow.convert(base, out, adapter=adapter)


def test_a_second_adapter_that_brings_its_own_head_draws_a_warning(tmp_path, out):
    _, base, adapter = prepared(tmp_path, settings={"target_modules": ["lm_head"]})
    warnings = shardflow.convert(base, out, adapter=[adapter, adapter]).warnings
    assert any("replaces what was averaged or merged before" in warning for warning in warnings)


def test_a_tied_embedding_draws_its_warning_under_custom_code_too(tmp_path, out):
    _, base, adapter = prepared(tmp_path, "phi3", TIED, {"target_modules": ["embed_tokens"]})
    edit(base / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    assert any(
        "they are tied" in warning for warning in shardflow.convert(base, out, adapter=adapter).warnings
    )
