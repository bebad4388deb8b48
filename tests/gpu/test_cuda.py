"""A real GPU against the CPU."""

import pytest
import torch

import shardflow
from tests.checkpoints import (
    LLAMA,
    assert_same,
    distinct,
    flip_bit,
    llama_state,
    read_ranks,
    save,
    save_copies,
    save_cosmos,
    save_llama,
)
from tests.gpu.device import DEVICE, WIDE, assert_same_bytes, needs_device, on_host
from tests.oracles import reference
from tests.verifier.formula_faults import FORMULA_REQUESTS

pytestmark = needs_device


def on_both(source, folder, **options):
    cpu, gpu = (
        shardflow.convert(source, folder / name, device=device, **options)
        for name, device in (("host", "cpu"), ("device", DEVICE))
    )
    assert gpu.device.startswith(DEVICE)
    assert gpu.verification == cpu.verification
    assert_same_bytes(folder / "device", folder / "host", cpu.files)
    return gpu


@pytest.mark.parametrize("memory", ["8KiB", "256MiB"])
def test_merging_permuting_and_casting(tmp_path, memory):
    shardflow.convert(save_cosmos(tmp_path / "model.pt"), tmp_path / "ranks", tp=2, device="cpu")
    options = {"layout": "cosmos-te", "layout_option": "rope=v1", "dtype": "float16", "replicas": "mean"}
    on_both(tmp_path / "ranks", tmp_path, tp=4, memory=memory, **options)


@pytest.mark.parametrize("layout", ["hf", "transformers", "vllm", "megatron", "torchtitan"])
def test_layouts_over_many_windows(tmp_path, layout):
    on_both(save_llama(tmp_path / "llama", **WIDE), tmp_path, tp=4, layout=layout, memory="16MiB")


@pytest.mark.parametrize(("source", "dtype"), [(torch.bfloat16, "float32"), (torch.float16, "bfloat16")])
def test_casts_of_every_16_bit_pattern(tmp_path, source, dtype):
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(source).view(256, 256)
    result = on_both(save({"w": every}, tmp_path / "m.pt"), tmp_path, tp=2, split="w:1", dtype=dtype)
    assert result.verification.non_finite == {"w": int((~every.isfinite()).sum())}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_of_ties_and_subnormals(tmp_path, dtype):
    values = torch.arange(0, 0x4770_0000, 0x1000, dtype=torch.int32).view(torch.float32)
    result = on_both(save({"w": values}, tmp_path / "m.pt"), tmp_path, dtype=dtype)
    assert_same(read_ranks(result), [{"w": values.to(getattr(torch, dtype))}])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_means_of_copies_that_differ(tmp_path, dtype):
    copies = [{"w": distinct(str(rank), (30_000,), dtype)} for rank in range(3)]
    result = on_both(save_copies(tmp_path / "ranks", copies), tmp_path, replicate="w", replicas="mean")
    assert result.verification.differing_replicas == ("w",)


def test_every_width_of_element_is_split_and_counted(tmp_path):
    noise = torch.randint(256, (64, 256), dtype=torch.uint8, generator=torch.manual_seed(0))
    names = (
        "float8_e4m3fn",
        "float8_e5m2",
        "uint16",
        "uint32",
        "uint64",
        "float64",
        "complex64",
        "complex128",
    )
    state = {name: noise.clone().view(getattr(torch, name)) for name in names}
    assert on_both(save(state, tmp_path / "m.pt"), tmp_path, tp=2, split="*:1").verification.non_finite


def test_chunks_are_joined_and_cast(tmp_path):
    source = save_llama(tmp_path / "llama", llama_state(dtype=torch.float64))
    shardflow.convert(source, tmp_path / "dcp", format="dcp", dp_shard=2, tp=2, device="cpu")
    on_both(tmp_path / "dcp", tmp_path, format="safetensors", model=source, dtype="bfloat16")


@pytest.mark.parametrize("options", [{}, {"atol": 1e-3}])
def test_compare_finds_what_the_cpu_finds(tmp_path, options):
    a, b = (
        save({"same": torch.ones(8), "w": distinct(name, (300, 500))}, tmp_path / f"{name}.pt")
        for name in "ab"
    )
    (cpu,), (gpu,) = (
        shardflow.compare(a, b, device=device, **options).mismatches for device in ("cpu", DEVICE)
    )
    assert gpu.values.model_dump() == cpu.values.model_dump() | {
        "relative_l2": pytest.approx(cpu.values.relative_l2, rel=1e-4)
    }


def test_an_overflow_is_refused(tmp_path):
    source = save({"w": torch.tensor([1.0, 1e6])}, tmp_path / "m.pt")
    with pytest.raises(shardflow.RequestError, match=r"w holds 1e\+06, which would overflow float16"):
        shardflow.convert(source, tmp_path / "out", dtype="float16", device=DEVICE)


def test_one_flipped_bit_is_found(tmp_path):
    source = save_llama(tmp_path / "llama", **WIDE)
    shardflow.convert(source, tmp_path / "out", tp=2, device="cpu")
    flip_bit(tmp_path / "out" / "model-tp-1-of-2.safetensors", 5_000_000)
    with pytest.raises(shardflow.VerificationError, match="differs from the source in 1 element"):
        shardflow.verify(tmp_path / "out", against=source, device=DEVICE)


def test_load_streams_a_rank_onto_the_device(tmp_path):
    rank = shardflow.load(save_llama(tmp_path, **WIDE), tp=2, rank=1, device=DEVICE, memory="4MiB")
    assert {tensor.device.type for tensor in rank.values()} == {torch.device(DEVICE).type}
    expected = reference.split(llama_state(LLAMA | WIDE), 2)[1]
    assert_same(on_host(rank.items()), expected)


WITH_PRODUCTS = ["dora", "dora in small windows", "adapted experts"]


@pytest.mark.parametrize("name", [name for name in FORMULA_REQUESTS if name not in WITH_PRODUCTS])
def test_formulas(tmp_path, name):
    on_both(folder=tmp_path, **FORMULA_REQUESTS[name](tmp_path / "inputs"))


@pytest.mark.parametrize("name", WITH_PRODUCTS)
def test_products_from_one_device_are_verified_on_the_other(tmp_path, name):
    fields = FORMULA_REQUESTS[name](tmp_path / "inputs")
    for number, (writer, verifier) in enumerate([("cpu", DEVICE), (DEVICE, "cpu")]):
        release = shardflow.convert(dest=tmp_path / str(number), device=writer, tp=2, **fields)
        assert shardflow.verify(
            release.dest, against=fields["source"], device=verifier
        ).comparison.has_products
