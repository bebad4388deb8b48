"""The hf layout against transformers itself."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

import shardflow
from tests.checkpoints import (
    LLAMA,
    assert_same,
    distinct,
    llama_state,
    read_ranks,
    save,
    save_json,
    save_llama,
)
from tests.oracles import reference, tensor_parallel

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"head_dim": 6},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 12, "attention_bias": True},
}
TOKENS = torch.tensor([36, 0, 17, 9, 10, 28, 19, 5])


def tiny(family):
    """Every parameter is random, the norms and biases too."""
    sizes = {key: value for key, value in LLAMA.items() if type(value) is int} | {"vocab_size": 37}
    config = transformers.AutoConfig.for_model(family, **sizes, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, parameter in model.named_parameters():
        parameter.data = distinct(key, parameter.shape) * 0.3 + ("norm" in key)
    return model


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens[None]).logits[0]


def from_pretrained(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def parallel_logits(folders, tp, tokens):
    for folder in folders:
        torch.save(tokens, folder / "tokens")
    command = [sys.executable, tensor_parallel.__file__]
    rendezvous = folders[0] / "rendezvous"
    ranks = [subprocess.Popen([*command, str(rank), str(tp), rendezvous, *folders]) for rank in range(tp)]
    try:
        assert [process.wait(300) for process in ranks] == [0] * tp
    finally:
        for process in ranks:
            process.kill()
    return [torch.load(folder / "logits") for folder in folders]


@pytest.mark.parametrize("tp", [2, 4])
def test_tensor_parallel_logits_of_every_family(tmp_path, out, tp):
    models = {family: tiny(family) for family in FAMILIES}
    for family, model in models.items():
        model.save_pretrained(tmp_path / family, max_shard_size="20KB")
        shardflow.convert(tmp_path / family, out / family, tp=tp)
    found = parallel_logits([out / family for family in models], tp, TOKENS)
    for model, result in zip(models.values(), found, strict=True):
        torch.testing.assert_close(result, logits(model), atol=1e-4, rtol=1e-4)


def test_smollm2_from_the_hub_at_tp_3(out):
    result = shardflow.convert(f"hf://{SMOLLM}", out / "tp3", tp=3)
    assert result.verification.tensors == 272
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(out / "tp3")("The capital of France is").input_ids
    )
    original = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    (found,) = parallel_logits([out / "tp3"], 3, tokens)
    torch.testing.assert_close(found, logits(original, tokens), atol=1e-3, rtol=1e-4)

    assert shardflow.convert(f"hf://{SMOLLM}", out / "tp3", tp=3).status == "already-published"
    shardflow.convert(out / "tp3", out / "tp1")
    assert_same(from_pretrained(out / "tp1").float().state_dict(), original.state_dict())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"format": "torch"}, {"max_file_size": "20kB"}], ids=str)
def test_one_rank_loads_with_from_pretrained_whatever_the_source_was_called(tmp_path, out, family, options):
    model = tiny(family)
    model.config.save_pretrained(tmp_path / "run")
    wrapped = {f"module._orig_mod.{key}": tensor for key, tensor in model.state_dict().items()}
    shardflow.convert(save({"state_dict": wrapped}, tmp_path / "run" / "epoch=3.ckpt"), out, **options)
    assert torch.equal(logits(from_pretrained(out)), logits(model))


def test_the_config_follows_a_cast(llama, out):
    shardflow.convert(llama, out, dtype="bfloat16")
    assert from_pretrained(out).dtype == torch.bfloat16
    assert json.loads((out / "config.json").read_text()) == LLAMA | {"dtype": "bfloat16"}


def test_padding_is_neither_kept_nor_doubled(llama, out):
    source = llama
    for tp, rows in ((4, 3), (2, 6), (1, 11)):
        ranks = read_ranks(shardflow.convert(source, out / str(tp), tp=tp))
        assert len(ranks[0]["lm_head.weight"]) == rows
        assert_same(ranks, reference.split(llama_state(), tp))
        assert json.loads((out / str(tp) / "config.json").read_text())["vocab_size"] == 11
        source = out / str(tp)


def test_padding_that_holds_values_is_not_thrown_away(tmp_path):
    padded = llama_state(LLAMA | {"vocab_size": 12})
    for number, rank in enumerate(reference.split(padded, 2)):
        save_llama(tmp_path, rank, f"model-tp-{number}-of-2.safetensors")
    with pytest.raises(shardflow.RequestError, match=r"lm_head.weight: the padding on rank 1 is not zero"):
        shardflow.load(tmp_path)
    assert_same(
        shardflow.load(tmp_path, model=save_json(LLAMA | {"vocab_size": 12}, tmp_path / "c.json")), padded
    )


def test_a_head_is_never_cut(tmp_path):
    with pytest.raises(
        shardflow.RequestError, match=r"(?s)across 1 or 2 ranks.*2 KV heads do not divide by 4"
    ):
        shardflow.load(save_llama(tmp_path, num_key_value_heads=2), tp=4)


def test_a_tied_table_saved_under_the_heads_name(tmp_path):
    state = llama_state(LLAMA | {"tie_word_embeddings": True})
    renamed = {key.replace("model.embed_tokens", "lm_head"): tensor for key, tensor in state.items()}
    assert_same(shardflow.load(save_llama(tmp_path, renamed, tie_word_embeddings=True)), state)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "model.layers.2.mlp.up_proj.weight: missing"),
        ({"num_hidden_layers": 1}, "model.layers.1.mlp.up_proj.weight: the model in .* has no such tensor"),
        (
            {"num_key_value_heads": 2},
            r"layers.\{0-1\}.self_attn.k_proj.weight: expected \[8, 32\] by .* found \[16, 32\]",
        ),
        ({"attention_bias": True}, "q_proj.bias: missing"),
        ({"vocab_size": "11"}, "vocab_size: Input should be a valid integer"),
    ],
)
def test_the_config_is_checked_against_the_tensors(tmp_path, changes, message):
    with pytest.raises(shardflow.RequestError, match=message):
        shardflow.load(save_llama(tmp_path, llama_state(), **changes))


def test_a_model_folder_supplies_geometry_and_sidecars(tmp_path, llama, out):
    source = save(llama_state(), tmp_path / "bare" / "step-10.pt")
    with pytest.raises(shardflow.RequestError, match=r"no config.json tells its heads"):
        shardflow.convert(source, out, tp=2)
    for name in ("tokenizer.json", "chat_template.jinja", "train.py", "README.md", "trainer_state.json"):
        (llama / name).write_text("{}")
    shardflow.convert(source, out, model=llama)
    expected = {
        "model.safetensors",
        "config.json",
        "tokenizer.json",
        "chat_template.jinja",
        "step-10.shardflow.json",
    }
    assert {path.name for path in out.iterdir()} == expected


def test_model_code_goes_along_where_the_config_names_it(tmp_path, out):
    folder = save_llama(tmp_path / "m", auto_map={"AutoModel": "modeling_x.X"})
    (folder / "modeling_x.py").write_text("raise SystemExit")
    shardflow.convert(folder, out)
    assert (out / "modeling_x.py").read_text() == "raise SystemExit"


def test_another_family_goes_to_one_rank_unchanged(tmp_path, out):
    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=37, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    config.save_pretrained(tmp_path / "gpt2")
    source = save(model.state_dict(), tmp_path / "gpt2" / "final.pt")
    assert_same(read_ranks(shardflow.convert(source, out)), [model.state_dict()])
    assert torch.equal(logits(from_pretrained(out)), logits(model))
    with pytest.raises(shardflow.RequestError, match="no tensor-parallel plan for GPT2LMHeadModel"):
        shardflow.load(source, tp=2)


def test_the_index_wins_over_a_second_copy_of_the_weights(tmp_path, out):
    model = tiny("mistral")
    model.save_pretrained(tmp_path / "repo", max_shard_size="20KB")
    save({"other": torch.ones(1)}, tmp_path / "repo" / "consolidated.safetensors")
    result = shardflow.convert(tmp_path / "repo", out)
    assert_same(read_ranks(result), [model.state_dict()])
    assert result.warnings == ("ignored other weights in the folder: consolidated.safetensors",)


@pytest.mark.parametrize("kind", ["fp8", "gptq"])
def test_weights_of_an_unstated_scheme_are_copied_but_never_cut_or_cast(tmp_path, out, kind):
    state, key = llama_state(), "model.layers.0.mlp.up_proj"
    weight = state.pop(f"{key}.weight")
    if kind == "fp8":
        state |= {
            f"{key}.weight": weight.to(torch.float8_e4m3fn),
            f"{key}.weight_scale_inv": torch.ones(3, 2),
        }
    else:
        state |= {
            f"{key}.qweight": torch.arange(192, dtype=torch.int32).view(4, 48),
            f"{key}.scales": weight[:1],
        }
    source = save_llama(tmp_path / "q", state)
    assert_same(read_ranks(shardflow.convert(source, out)), [state])
    for options in ({"tp": 2}, {"tp": 2, "replicate": "*"}, {"dtype": "bfloat16"}):
        with pytest.raises(
            shardflow.RequestError, match=f"(?s)no quantization_config says how|cannot be cast.*{key}"
        ):
            shardflow.load(source, **options)


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_adapters_are_not_exported_as_a_model(tmp_path, out, family):
    adapter = {f"model.layers.0.self_attn.q_proj.lora_{side}.weight": torch.ones(2, 32) for side in "AB"}
    source = save_llama(tmp_path / "peft", llama_state() | adapter, model_type=family, head_dim=4)
    with pytest.raises(shardflow.RequestError, match=r"lora_A.weight: part of a LoRA adapter"):
        shardflow.convert(source, out)
    assert "the output is the base model" in shardflow.convert(source, out, drop="*.lora_*").warnings[0]
