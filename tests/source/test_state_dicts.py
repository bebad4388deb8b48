"""A model in memory as the source of `load`, `iter_load` and `convert`."""

import gc
import os
import weakref

import pytest
import torch
import transformers

import shardflow
from tests.checkpoints import assert_same, distinct, llama_state, read, read_ranks
from tests.oracles import tiny_models
from tests.oracles.training_jobs import llama as parallel_llama


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama_tied", {"layout": "vllm", "tp": 2}),
        ("qwen3_moe", {"layout": "vllm", "tp": 2, "ep": 2}),
        ("deepseek_v3", {"layout": "sglang", "tp": 2, "dtype": "bfloat16"}),
        ("llama", {"layout": "vllm", "tp": 2, "memory": "64KiB"}),
        ("gemma2_tied", {"tp": 2}),
    ],
    ids=str,
)
def test_a_live_model_gives_what_its_files_give(tmp_path, out, name, options):
    folder = tiny_models.folder(tmp_path, name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    expected = read_ranks(shardflow.convert(folder, tmp_path / "expected", **options))
    assert_same(read_ranks(shardflow.convert(model.state_dict(), out, model=folder, **options)), expected)
    loaded = shardflow.load(model.state_dict(keep_vars=True), model=folder, rank=1, **options)
    assert_same(loaded, expected[1])
    assert_same(dict(shardflow.iter_load(model.state_dict(), model=folder, rank=1, **options)), expected[1])
    for tensor in loaded.values():
        tensor.zero_()
    assert_same(model.state_dict(), before)
    shardflow.verify(out, against=folder)


def test_any_views_and_dtypes(out):
    flat = distinct("flat", (64,), torch.float16)
    state = {
        "odd": distinct("odd", (3,), torch.uint8),
        "transposed": flat[3:33].view(5, 6).T,
        "strided": flat[1::7],
        "repeated": flat[:2].expand(3, 2),
        "empty": torch.ones(0, 2),
        "scalar": torch.tensor(True),
    }
    with torch.inference_mode():
        state["inferred"] = torch.arange(3)
    expected = {key: tensor.contiguous() for key, tensor in state.items()}
    nested = {"model": state, "optimizer": {"state": {0: {"exp_avg": flat}}}, "epoch": 3}
    with pytest.warns(UserWarning, match="weights only"):
        assert_same(shardflow.load(nested), expected)
    shardflow.convert(state, out)
    assert_same(read(out / "model.safetensors"), expected)


def test_a_release_knows_its_state_dict_by_content(llama, out):
    state = llama_state()
    assert shardflow.convert(state, out, model=llama).status == "published"
    assert shardflow.convert(llama_state(), out, model=llama).status == "already-published"
    state["lm_head.weight"].data[0, 0] += 1
    with pytest.raises(shardflow.RequestError, match="overwrite"):
        shardflow.convert(state, out, model=llama)
    shardflow.convert(state, out, model=llama, overwrite=True)
    assert_same(read(out / "model.safetensors"), state)


def test_nothing_in_the_working_directory_is_taken_for_the_model(llama, out, monkeypatch):
    monkeypatch.chdir(llama)
    assert [file.name for file in shardflow.convert({"w": torch.ones(2)}, out).files] == ["model.safetensors"]


def test_a_step_of_training_in_between_is_noticed():
    state = {key: distinct(key, (4096,)) for key in "abc"}
    tensors = shardflow.iter_load(state, memory="16KiB")
    next(tensors)
    state["a"] += 1
    with pytest.raises(shardflow.StorageError, match="changed while it was being read"):
        next(tensors)


def test_the_iterator_holds_no_tensor_that_it_has_given_and_leaves_no_file_open(llama):
    shardflow.load(llama)
    descriptors = len(os.listdir("/proc/self/fd"))
    tensors = shardflow.iter_load(llama, tp=2, memory="8KiB")
    first = weakref.ref(next(tensors)[1])
    gc.collect()
    assert first() is None
    del tensors
    shardflow.iter_load(llama)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_the_iterator_refuses_at_once(llama):
    with pytest.raises(shardflow.RequestError, match="there is no rank 2"):
        shardflow.iter_load(llama, tp=2, rank=2)


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(2, device="meta"), "a meta tensor"),
        (lambda: torch.eye(2).to_sparse(), "a sparse"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "lazily conjugated"),
        (freed, "its memory has been freed"),
    ],
)
def test_what_has_no_plain_bytes_is_refused(make, words):
    with pytest.raises(shardflow.RequestError, match=f"w: .*{words}"):
        shardflow.load({"w": make()})


def test_dtensors_are_taken_only_where_they_are_whole(saved):
    assert "a DTensor that spans several processes" in (saved / "refusal-1.txt").read_text()
    assert "full_tensor()" in (saved / "refusal-1.txt").read_text()
    assert_same(read(saved / "from-memory-1.pt"), parallel_llama().state_dict())
