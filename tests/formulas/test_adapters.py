"""--adapter against peft's `merge_and_unload`."""

import json
import shutil

import pytest
import torch
import transformers

import shardflow
from tests.checkpoints import assert_same, read, read_ranks, save, save_json, snapshot
from tests.families.tiny import logits_of, tiny_model
from tests.oracles.adapters import assert_within_one_unit, merged_by_peft, trained
from tests.oracles.quantised import SCHEMES, save_quantised, unpacked

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LINEAR = {"target_modules": "all-linear"}
QUERY = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]}
TIED = {"tie_word_embeddings": True}
CASES = {
    "plain": ("llama", {}, LINEAR),
    "rslora": ("llama", {}, LINEAR | {"use_rslora": True, "r": 6}),
    "dora": ("llama", {}, LINEAR | {"use_dora": True}),
    "patterns": (
        "llama",
        {},
        LINEAR
        | {
            "rank_pattern": {"o_proj": 2, "^model.layers.1.mlp.up_proj": 7},
            "alpha_pattern": {r"0\..*_proj": 1},
        },
    ),
    "embedding": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "embedding with dora": ("llama", {}, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "modules to save": ("llama", {}, QUERY | {"modules_to_save": ["lm_head", "norm"]}),
    "a head of its own": ("llama", TIED, QUERY | {"modules_to_save": ["lm_head"]}),
    "a trained tie": (
        "llama",
        TIED,
        QUERY | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "biases": ("qwen2", {}, QUERY | {"bias": "all"}),
    "lora bias": ("qwen2", {}, QUERY | {"lora_bias": True}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "c_fc"]}),
    "conv1d with dora": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "conv1d and linear": ("gpt2", {"tie_word_embeddings": False}, {"target_modules": ["c_proj", "lm_head"]}),
    "fused": ("phi3", {}, LINEAR | {"use_dora": True}),
    "experts": ("mixtral", {}, EXPERTS | QUERY),
    "one matrix of experts": ("qwen3_moe", {}, EXPERTS | {"target_parameters": ["mlp.experts.gate_up_proj"]}),
    "experts without a built-in table": ("olmoe", {}, EXPERTS),
    "transposed experts": ("gpt_oss", {}, EXPERTS),
    "with a tower": ("llava", {}, LINEAR),
}


def state_of(model, folder):
    model = type(model).from_pretrained(folder)
    return model.state_dict()


def prepared(folder, kind="llama", changes=None, settings=LINEAR, dtype=torch.bfloat16):
    tiny_model(kind, **changes or {}).to(dtype).save_pretrained(folder / "base")
    model_class = getattr(
        transformers, json.loads((folder / "base/config.json").read_text())["architectures"][0]
    )
    model = model_class.from_pretrained(folder / "base")
    trained(model, **settings).save_pretrained(folder / "adapter")
    return model, folder / "base", folder / "adapter"


@pytest.mark.parametrize("name", CASES)
def test_as_peft_merges(tmp_path, out, name):
    model, base, adapter = prepared(tmp_path, *CASES[name])
    before = snapshot(base), snapshot(adapter)
    result = shardflow.convert(base, out, adapter=adapter, memory="2MiB")
    expected = merged_by_peft(model, adapter).state_dict()
    assert any(not torch.equal(tensor, model.state_dict()[key]) for key, tensor in expected.items())
    assert_within_one_unit(state_of(model, out), expected, model.state_dict())
    assert {key.source for key in result.key_map} >= set(read(adapter / "adapter_model.safetensors"))
    assert shardflow.verify(out, against=base).comparison.has_products
    assert (snapshot(base), snapshot(adapter)) == before


@pytest.mark.parametrize("name", ["plain", "dora", "experts"])
def test_in_float32_the_logits_are_those_of_the_unmerged_model(tmp_path, out, name):
    import peft

    model, base, adapter = prepared(tmp_path, *CASES[name], dtype=torch.float32)
    shardflow.convert(base, out, adapter=adapter)
    expected = logits_of(peft.PeftModel.from_pretrained(model, adapter).eval())
    torch.testing.assert_close(logits_of(type(model).from_pretrained(out)), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("changes", [{}, TIED], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens", "q_proj"]},
        QUERY | {"modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=["targeted", "saved"],
)
def test_a_grown_vocabulary(tmp_path, out, settings, changes):
    model, base, adapter = prepared(tmp_path, changes=changes)
    model.resize_token_embeddings(104)
    shutil.rmtree(adapter)
    trained(model, **settings).save_pretrained(adapter, save_embedding_layers=True)
    (base / "tokenizer.json").write_text('{"tokens": 97}')
    (adapter / "tokenizer.json").write_text('{"tokens": 104}')
    if not changes and "modules_to_save" not in settings:  # peft saves no head then
        with pytest.raises(
            shardflow.RequestError, match=r"vocabulary of 104, but lacks the grown lm_head\.weight"
        ):
            shardflow.convert(base, out, adapter=adapter)
        return
    shardflow.convert(base, out, adapter=adapter)
    assert_within_one_unit(
        state_of(model, out), merged_by_peft(model, adapter).state_dict(), model.state_dict()
    )
    assert (out / "tokenizer.json").read_text() == '{"tokens": 104}'
    shardflow.verify(out, against=base)


def test_two_adapters_one_after_the_other(tmp_path, out):
    model, base, first = prepared(tmp_path, dtype=torch.float64)
    trained(model, **QUERY, use_dora=True).save_pretrained(second := tmp_path / "second")
    shardflow.convert(base, out, adapter=[first, second])
    expected = merged_by_peft(model, first, second).state_dict()
    torch.testing.assert_close(state_of(model, out), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("file", ["model.safetensors", "model.pt", "dcp"])
def test_a_checkpoint_with_its_adapter_inside(tmp_path, out, file):
    import torch.distributed.checkpoint as dcp

    model, base, adapter = prepared(tmp_path, settings=(settings := QUERY | {"modules_to_save": ["lm_head"]}))
    state, source = trained(model, **settings).state_dict(), tmp_path / "run" / file
    dcp.save({"model": state}, checkpoint_id=source) if file == "dcp" else save(state, source)
    with pytest.raises(shardflow.RequestError):
        shardflow.convert(source, out, model=base, layout="hf")
    shardflow.convert(source, out, model=base, layout="hf", adapter=adapter / "adapter_config.json")
    assert_within_one_unit(
        state_of(model, out), merged_by_peft(model, adapter).state_dict(), model.state_dict()
    )
    shardflow.verify(out, against=source)


def test_onto_a_quantised_base(tmp_path, out):
    source = save_quantised(tmp_path / "source", SCHEMES["gptq"], dtype="float32")
    plain = shardflow.convert(source, tmp_path / "plain", dequantize=True, dtype="float32").dest
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    trained(model, **LINEAR).save_pretrained(adapter := tmp_path / "adapter")
    with pytest.raises(shardflow.RequestError, match="Give --dequantize too"):
        shardflow.convert(source, out, adapter=adapter)
    shardflow.convert(source, out, adapter=adapter, dequantize=True, dtype="bfloat16")
    exact = unpacked(SCHEMES["gptq"], read(source / "model.safetensors"), torch.float32)
    expected = merged_by_peft(model, adapter).bfloat16().state_dict()
    assert_within_one_unit(read(out / "model.safetensors"), expected, exact)


@pytest.mark.parametrize("name", ["dora", "embedding", "experts"])
@pytest.mark.parametrize(
    "options",
    [{"layout": "vllm", "tp": 4}, {"layout": "megatron", "tp": 2}, {"layout": "transformers", "tp": 2}],
    ids=str,
)
def test_into_any_layout_and_from_any(tmp_path, out, name, options):
    _, base, adapter = prepared(tmp_path, *CASES[name])
    merged = shardflow.convert(base, tmp_path / "merged", adapter=adapter).dest
    shardflow.convert(base, out, adapter=adapter, **options)
    assert shardflow.compare(out, shardflow.convert(merged, tmp_path / "second", **options).dest).equal
    ranks = shardflow.convert(base, tmp_path / "ranks", **options).dest
    shardflow.convert(ranks, tmp_path / "from ranks", adapter=adapter, layout="hf")
    assert_same(read(tmp_path / "from ranks" / "model.safetensors"), read(f"{merged}/model.safetensors"))


def test_load_merges_too(tmp_path, out):
    _, base, adapter = prepared(tmp_path, *CASES["dora"])
    ranks = read_ranks(shardflow.convert(base, out, adapter=adapter, tp=2))
    assert_same(shardflow.load(base, adapter=adapter, tp=2, rank=1), ranks[1])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("saved"), settings=QUERY)


KEY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "tensors", "words"),
    [
        ({"peft_type": "IA3"}, {}, "only LORA is merged, found 'IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights is 'pissa'"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, {}, "layer_replication"),
        ({"trainable_token_indices": [1]}, {}, "trainable_token_indices"),
        ({"a_later_invention": True}, {}, "a_later_invention is True"),
        ({"r": 8}, {}, "its rank is 8"),
        ({"use_dora": True}, {}, "use_dora is True, but it has no magnitudes"),
        ({"rank_pattern": {"(": 2}}, {}, "not a regular expression"),
        ({}, {f"{KEY}.lora_B.weight": None}, "its matrix B is missing"),
        ({}, {f"{KEY}.lora_B.weight": torch.ones(60, 4)}, r"its update is \[60, 64\]"),
        ({}, {f"{KEY}.lora_E": torch.ones(4)}, "does not know what this"),
        (
            {},
            {"base_model.model.score.weight": torch.ones(2, 64)},
            "score.weight: the model has no such tensor",
        ),
    ],
)
def test_what_is_not_understood_is_refused(saved, tmp_path, out, settings, tensors, words):
    _, base, original = saved
    adapter = tmp_path / "adapter"
    save_json(
        json.loads((original / "adapter_config.json").read_text()) | settings, adapter / "adapter_config.json"
    )
    state = read(original / "adapter_model.safetensors") | tensors
    save(
        {key: each for key, each in state.items() if each is not None}, adapter / "adapter_model.safetensors"
    )
    with pytest.raises(shardflow.RequestError, match=words):
        shardflow.convert(base, out, adapter=adapter)
    assert not out.exists()


def test_the_adapter_is_part_of_the_release(saved, tmp_path, out):
    model, base, original = saved
    adapter = shutil.copytree(original, tmp_path / "adapter")
    first = shardflow.convert(base, out, adapter=adapter)
    assert [(each.role, each.url) for each in first.inputs] == [("adapter", str(adapter))]
    assert shardflow.convert(base, out, adapter=f"{adapter}/").status == "already-published"
    with pytest.raises(shardflow.RequestError, match="overwrite"):
        shardflow.convert(base, out)

    trained(model, **QUERY, lora_alpha=7).save_pretrained(adapter)
    with pytest.raises(shardflow.RequestError, match="overwrite"):
        shardflow.convert(base, out, adapter=adapter)
    with pytest.raises(shardflow.VerificationError, match=r"q_proj\.weight"):
        shardflow.verify(out, against=base)
    assert shardflow.verify(out, against=base, adapter=original).comparison.bytes == first.verification.bytes
