"""A GPU that the caller uses too: its memory, its streams, its settings and its tensors."""

import contextlib

import pytest
import torch

import shardflow
from tests.checkpoints import LLAMA, assert_same, llama_state, save_llama
from tests.gpu.device import DEVICE, WIDE, assert_same_bytes, needs_device, on_host, only_cuda
from tests.verifier.formula_faults import FORMULA_REQUESTS

pytestmark = needs_device
VLLM = {"layout": "vllm", "tp": 2}


def keep_the_stream_busy():
    torch.cuda._sleep(1 << 29)  # cycles: about a third of a second


@contextlib.contextmanager
def room_for(size):
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(DEVICE) + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@only_cuda
@pytest.mark.parametrize(
    "options",
    [{"layout": "meta", "tp": 2, "dtype": "float16"}, {"quantize": "fp8-block"}, {"dtype": "float64"}],
    ids=str,
)
def test_device_memory_stays_inside_the_budget(tmp_path, options):
    source = save_llama(tmp_path / "llama", **WIDE)
    torch.cuda.reset_peak_memory_stats(DEVICE)
    before, reserved = torch.cuda.memory_allocated(DEVICE), torch.cuda.memory_reserved(DEVICE)
    shardflow.convert(source, tmp_path / "out", device=DEVICE, memory="8MiB", **options)
    assert 0 < torch.cuda.max_memory_allocated(DEVICE) - before <= 8 << 20
    assert torch.cuda.memory_reserved(DEVICE) <= reserved + (2 << 20)


@only_cuda
def test_merging_an_adapter_leaves_no_memory_behind(tmp_path):
    fields = FORMULA_REQUESTS["dora"](tmp_path / "inputs")
    torch.cuda.reset_peak_memory_stats(DEVICE)
    before = torch.cuda.memory_allocated(DEVICE)
    shardflow.convert(dest=tmp_path / "out", device=DEVICE, **fields | {"memory": "1MiB"})
    assert torch.cuda.memory_allocated(DEVICE) == before
    assert torch.cuda.max_memory_allocated(DEVICE) - before <= 1 << 20


@only_cuda
def test_a_full_gpu_is_named_and_nothing_is_published(tmp_path):
    source = save_llama(tmp_path / "llama", **WIDE)
    with room_for(3 << 20), pytest.raises(shardflow.RequestError, match="has no room for the buffers"):
        shardflow.convert(source, tmp_path / "out", dtype="float16", device=DEVICE)
    assert not list((tmp_path / "out").glob("*.safetensors"))
    assert shardflow.convert(source, tmp_path / "out", dtype="float16", device=DEVICE).files


def test_a_state_dict_on_the_device_is_a_source(tmp_path):
    source = save_llama(tmp_path / "llama")
    live = {key: tensor.to(DEVICE) for key, tensor in llama_state().items()}
    loaded = shardflow.iter_load(live, model=source, rank=1, device=DEVICE, **VLLM)
    assert_same(on_host(loaded), shardflow.load(source, rank=1, **VLLM))
    shardflow.convert(live, tmp_path / "out", model=source, device=DEVICE, **VLLM)
    shardflow.verify(tmp_path / "out", against=source)


@only_cuda
def test_a_step_that_is_still_queued_is_waited_for(tmp_path):
    source = save_llama(tmp_path / "llama", **WIDE)
    final = {key: tensor.to(DEVICE) for key, tensor in llama_state(LLAMA | WIDE).items()}
    live = {key: torch.zeros_like(tensor) for key, tensor in final.items()}
    expected = shardflow.load(source, rank=1, **VLLM)
    torch.cuda.synchronize(DEVICE)
    with torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        keep_the_stream_busy()
        for key, tensor in live.items():
            tensor.copy_(final[key])
    assert_same(on_host(shardflow.iter_load(live, model=source, rank=1, device=DEVICE, **VLLM)), expected)


@only_cuda
def test_memory_that_queued_work_still_uses_is_not_filled_early(tmp_path):
    """As in an engine that copies each tensor into its model, and drops it before the copy has run."""
    source, copies = save_llama(tmp_path / "llama", **WIDE), {}
    for key, tensor in shardflow.iter_load(source, rank=1, device=DEVICE, memory="4MiB", **VLLM):
        if "mlp" in key:
            keep_the_stream_busy()
        copies[key] = tensor.clone()
    assert_same(on_host(copies.items()), shardflow.load(source, rank=1, **VLLM))


@pytest.mark.parametrize("name", ["dora", "to blocks", "gptq desc_act", "average"])
def test_the_callers_settings_change_no_byte(tmp_path, name):
    fields = FORMULA_REQUESTS[name](tmp_path / "inputs") | {"device": DEVICE}
    plain = shardflow.convert(dest=tmp_path / "plain", **fields)
    torch.set_float32_matmul_precision("medium")
    torch.use_deterministic_algorithms(True)
    try:
        with torch.device(DEVICE), torch.autocast(torch.device(DEVICE).type, torch.bfloat16):
            shardflow.convert(dest=tmp_path / "set", **fields)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)
    assert_same_bytes(tmp_path / "set", tmp_path / "plain", plain.files)


def test_a_file_that_torch_saved_from_the_device(tmp_path):
    source = save_llama(tmp_path / "llama")
    torch.save({key: tensor.to(DEVICE) for key, tensor in llama_state().items()}, tmp_path / "saved.pt")
    loaded = shardflow.load(tmp_path / "saved.pt", model=source, rank=1, **VLLM)
    assert_same(loaded, shardflow.load(source, rank=1, **VLLM))
