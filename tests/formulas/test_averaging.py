"""--average-with against torch in float64, bit for bit."""

import functools
import json
import operator
import shutil

import pytest
import torch

import shardflow
from tests.checkpoints import (
    LLAMA,
    assert_same,
    distinct,
    flip_bit,
    llama_state,
    offset_of,
    read,
    read_ranks,
    save,
    save_json,
    save_llama,
)
from tests.families.tiny import tiny_model
from tests.oracles import tiny_models
from tests.oracles.quantised import SCHEMES, save_quantised, unpacked
from tests.oracles.tiny_configs import CONFIGS


def step(state, number):
    return {key: distinct(f"{number} {key}", tensor.shape, tensor.dtype) for key, tensor in state.items()}


def mean(states, weights=None, dtype=None):
    weights = weights or [1] * len(states)
    return {
        key: functools.reduce(
            operator.add,
            (
                state[key].double() * (weight / sum(weights))
                for state, weight in zip(states, weights, strict=True)
            ),
        ).to(dtype or tensor.dtype)
        for key, tensor in states[0].items()
    }


@pytest.mark.parametrize("memory", ["512MiB", "128KiB"])
@pytest.mark.parametrize("weights", [None, [2, 1, 1], [0.1, 0, 7]], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_as_torch_averages(tmp_path, out, dtype, weights, memory):
    states = [step(llama_state(dtype=dtype), number) for number in range(3)]
    first, *others = (save_llama(tmp_path / str(number), state) for number, state in enumerate(states))
    result = shardflow.convert(first, out, average_with=others, average_weights=weights, memory=memory)
    assert_same(read(out / "model.safetensors"), mean(states, weights))
    assert [each.url for each in result.inputs] == list(map(str, others))
    assert not shardflow.verify(out, against=first).comparison.has_products


@pytest.mark.parametrize("model", ["llama", "qwen3_tied", "mixtral", "deepseek_v3"])
def test_in_any_formats_layouts_and_meshes(tmp_path, out, model):
    forms = [
        {"layout": "vllm", "tp": 2, "pp": 2},
        {"layout": "megatron", "tp": 2},
        {"format": "dcp", "dp_shard": 3},
        {"layout": "sglang", "tp": 4},
        {"format": "torch"},
    ]
    states, releases = [step(tiny_models.state(model), number) for number in range(len(forms))], []
    for number, (state, form) in enumerate(zip(states, forms, strict=True)):
        folder = save(state, tmp_path / str(number) / "model.safetensors").parent
        save_json(CONFIGS[model], folder / "config.json")
        releases.append(shardflow.convert(folder, tmp_path / f"form {number}", **form).dest)
    result = shardflow.convert(releases[0], out, average_with=releases[1:], layout="hf", dtype="bfloat16")
    expected = mean(states, dtype=torch.bfloat16)
    expected |= {key: value for key, value in mean(states).items() if key in result.spared}
    assert_same(read(out / "model.safetensors"), expected)
    shardflow.verify(out, against=releases[0])


def test_with_the_ranks_of_transformers(tmp_path, out):
    states = [step(tiny_models.state("gemma2"), number) for number in range(2)]
    for number, state in enumerate(states):
        save(state, tmp_path / str(number) / "model.safetensors")
        save_json(CONFIGS["gemma2"], tmp_path / str(number) / "config.json")
    ranks = shardflow.convert(tmp_path / "1", tmp_path / "ranks", tp=2).dest
    shardflow.convert(tmp_path / "0", out, average_with=ranks)
    assert_same(read(out / "model.safetensors"), mean(states))
    shardflow.verify(out, against=tmp_path / "0")


def test_into_ranks_and_by_load(tmp_path, out):
    states = [step(llama_state(), number) for number in range(2)]
    first, second = (save_llama(tmp_path / str(number), state) for number, state in enumerate(states))
    expected = read_ranks(
        shardflow.convert(save_llama(tmp_path / "mean", mean(states)), tmp_path / "ranks", tp=4)
    )
    assert_same(read_ranks(shardflow.convert(first, out, average_with=second, tp=4)), expected)
    assert_same(shardflow.load(first, average_with=second, tp=4, rank=3), expected[3])


def test_a_quantised_one_is_not_rounded_before_it_is_averaged(tmp_path, out):
    sources = [save_quantised(tmp_path / name, SCHEMES[name]) for name in ("block fp8", "awq")]
    states = [
        unpacked(SCHEMES[each.name], read(each / "model.safetensors"), torch.float32) for each in sources
    ]
    shardflow.convert(sources[0], out, average_with=sources[1], dequantize=True)
    assert_same(read(out / "model.safetensors"), mean(states, dtype=torch.bfloat16))


def test_integers_must_agree(tmp_path, out):
    def saved(name, last):
        state = {"w": distinct(name, (3, 4)), "scalar": distinct(name, ()), "empty": torch.ones(0, 2)}
        return save(
            state | {"ids": torch.tensor([1, 2, last]), "mask": torch.ones(2).bool()},
            tmp_path / name / "m.pt",
        )

    first, alike, other = saved("first", 3), saved("alike", 3), saved("other", 4)
    with pytest.raises(
        shardflow.RequestError, match=r"ids: .*other/m.pt differs in 1 element, first at \[2\]"
    ):
        shardflow.convert(first, out, average_with=[alike, other])
    with pytest.raises(shardflow.RequestError, match="ids: "):
        shardflow.load(first, average_with=other)
    shardflow.convert(first, out, average_with=alike)
    assert_same(read(out / "m.pt"), mean([read(first), read(alike)]))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 3}, r"layers\.2\..*: the source lacks it"),
        ({"vocab_size": 12}, r"float32 \[12, 32\], against the source's float32 \[11, 32\]"),
        ({"num_attention_heads": 4, "num_key_value_heads": 2}, "another model"),
        ({"rope_theta": 5e5}, "rope_parameters: .*500000.0.*, against the source's .*10000"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_parameters: .*linear"),
        ({"hidden_act": "gelu"}, "hidden_act: gelu, against the source's silu"),
        ({"model_type": "mistral", "architectures": ["MistralForCausalLM"]}, "model_type: mistral"),
    ],
)
def test_another_model_is_refused(tmp_path, out, changes, words):
    source = save_llama(tmp_path / "source", rope_theta=1e4)
    with pytest.raises(shardflow.RequestError, match=words):
        shardflow.convert(source, out, average_with=save_llama(tmp_path / "other", **changes))


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ("1,1,1", "expected 2 numbers"),
        ("0,0", "all zero"),
        ("1,-1", "greater than or equal"),
        ("1,nan", "average_weights"),
    ],
)
def test_bad_weights(llama, out, weights, words):
    with pytest.raises(shardflow.RequestError, match=words):
        shardflow.convert(llama, out, average_with=llama, average_weights=weights)


def test_every_checkpoint_is_held_against_its_own_checksums(tmp_path, out):
    states = [step(llama_state(), number) for number in range(2)]
    first, second = (
        save_llama(tmp_path / str(n), state, "pytorch_model.bin") for n, state in enumerate(states)
    )
    flip_bit(path := second / "pytorch_model.bin", offset_of(path, states[1]["model.norm.weight"]))
    with pytest.raises(shardflow.RequestError, match=r"model\.norm\.weight: fails the CRC"):
        shardflow.convert(first, out, average_with=second)
    assert not out.exists()


def test_the_ranks_of_every_checkpoint_must_agree(llama, tmp_path, out):
    release = shardflow.convert(llama, ranks := tmp_path / "ranks", tp=2)
    _, second = read_ranks(release)
    second["model.norm.weight"] += 1
    save(second, ranks / next(file.name for file in release.files if file.rank == 1))
    (ranks / "model.shardflow.json").unlink()
    with pytest.raises(
        shardflow.RequestError, match=r"(?s)merge the ranks of .*ranks.*model.norm.weight: rank 1 differs"
    ):
        shardflow.convert(llama, out, average_with=ranks)
    assert shardflow.convert(llama, out, average_with=ranks, replicas="first").verification.differing_replicas


def test_a_destination_cannot_be_an_input(llama, tmp_path):
    other = save_llama(tmp_path / "other", step(llama_state(LLAMA), 1))
    with pytest.raises(shardflow.RequestError):
        shardflow.convert(llama, other, average_with=other, overwrite=True)
    assert_same(read(other / "model.safetensors"), step(llama_state(LLAMA), 1))


def with_settings(source, folder, **changes):
    config = json.loads((shutil.copytree(source, folder) / "config.json").read_text())
    return save_json(config | changes, folder / "config.json").parent


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("gpt2", "n_head", 2),
        ("gpt2", "activation_function", "relu"),
        ("granite", "residual_multiplier", 0.25),
        ("gemma2", "sliding_window", 3),
        ("starcoder2", "norm_epsilon", 0.1),
    ],
)
def test_any_setting_that_is_not_known_to_be_harmless_must_agree(tmp_path, out, kind, name, value):
    tiny_model(kind).save_pretrained(source := tmp_path / "source")
    with pytest.raises(shardflow.RequestError, match=f"(?s)another model.*{name}: {value}, against"):
        shardflow.convert(
            source, out, average_with=with_settings(source, tmp_path / "other", **{name: value})
        )
    harmless = {
        "use_cache": False,
        "transformers_version": "4.0",
        "trained_by": "a script",
        "attn_pdrop": 0.5,
    }
    shardflow.convert(source, out, average_with=with_settings(source, tmp_path / "alike", **harmless))


def test_the_rotary_settings_of_transformers_4_and_5_are_one_model(tmp_path, out):
    old = save_llama(tmp_path / "old", rope_theta=500.0)
    new = save_llama(tmp_path / "new", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    for folder, text in ((old, "{}"), (new, "[]")):
        (folder / "tokenizer.json").write_text(text)
    assert (
        f"{new}/model.safetensors has another tokenizer.json than the source"
        in shardflow.convert(old, out, average_with=new).warnings
    )


def test_adapters_are_not_averaged(tmp_path, out):
    files = [save({"q.lora_A.weight": torch.ones(2, 2)}, tmp_path / f"{name}.pt") for name in "ab"]
    with pytest.raises(shardflow.RequestError, match="cannot average LoRA adapters"):
        shardflow.convert(files[0], out, average_with=files[1])
