"""Cosmos's diffusion models: sharding as NVIDIA's script does, and merging a job's ranks with their EMA."""

import pytest
import torch

import shardflow
from shardflow.operations.sweeping.backlog import Backlog
from shardflow.operations.sweeping.request import sweep_request
from tests.checkpoints import assert_same, read, save
from tests.oracles.cosmos_diffusion import BUFFERS, NVIDIAS_DIGESTS, digest, state
from tests.oracles.releases import assert_refused, ranks_of

LAYOUT = "cosmos-diffusion"
EMA = state("ema") | {key: state()[key] for key in BUFFERS}


@pytest.fixture
def whole(tmp_path):
    extra = {"net.blocks.block0.blocks.0.block.attn.to_q.1._extra_state": torch.zeros(3, dtype=torch.uint8)}
    return save(state() | extra, tmp_path / "whole" / "model.pt")


def share(tensors, rank, tp):
    def cut(key, tensor):
        if key.endswith(("to_out.0.weight", "layer2.weight")):
            return tensor.chunk(tp, 1)[rank]
        return tensor.chunk(tp)[rank] if key.endswith((".0.weight", "layer1.weight")) else tensor

    return {key: cut(key, tensor).clone() for key, tensor in tensors.items()}


def save_job(folder, tp=4, ema=EMA):
    """As the trainer leaves it. The EMA has only what trains, with dashes in its names."""
    for rank in range(tp):
        averages = ema and {
            k.replace(".", "-"): v for k, v in share(ema, rank, tp).items() if k not in BUFFERS
        }
        document = {"model": share(state(), rank, tp), "ema": averages, "trained_data_record": {"video": 8}}
        save(document, folder / f"iter_000000100_model_mp_{rank}.pt")
    return save({"grad_scaler": {}, "iteration": 100}, folder / "iter_000000100.pt")


@pytest.mark.parametrize("options", [{"layout": LAYOUT}, {}], ids=["named", "detected"])
@pytest.mark.parametrize("tp", NVIDIAS_DIGESTS)
def test_the_ranks_are_nvidias(whole, out, tp, options):
    result = shardflow.convert(whole, out, tp=tp, **options)
    files = [read(out / f"model_model_mp_{rank}.pt") for rank in range(tp)]
    assert [list(file.items())[1:] for file in files] == [[("ema", None)]] * tp
    assert digest(file["model"] for file in files) == NVIDIAS_DIGESTS[tp]
    assert read(out / "model.pt").items() >= {"iteration": 0}.items()
    assert read(out / "model.pt")["grad_scaler"] == {}
    assert f"load_path={out}/model.pt, tensor_model_parallel_size={tp}" in result.usage
    assert shardflow.verify(out, against=whole).comparison.tensors


def test_the_jobs_ranks_here_are_cut_as_nvidias():
    assert digest(share(state(), rank, 8) for rank in range(8)) == NVIDIAS_DIGESTS[8]


def test_both_sets_of_weights_are_merged_into_one_folder(tmp_path, out):
    job = save_job(tmp_path / "job")
    regular = shardflow.convert(job, out)
    assert "left out the EMA" in regular.warnings[0]
    averaged = shardflow.convert(job, out, layout_option="weights=ema")
    assert "these have no EMA" in averaged.warnings[0]
    assert_same(read(out / "iter_000000100_reg_model.pt"), state())
    assert_same(read(out / "iter_000000100_ema_model.pt"), EMA)
    assert shardflow.verify(averaged.manifest, against=job).comparison.tensors == len(EMA)
    assert shardflow.compare(job, out / "iter_000000100_reg_model.pt").equal


def test_ranks_go_to_another_number_and_back(tmp_path, out):
    shardflow.convert(save_job(tmp_path / "job"), tmp_path / "two", tp=2)
    assert_same(ranks_of(shardflow.convert(tmp_path / "two", out)), [state()])


def test_a_sweep_finds_what_it_merged(tmp_path, out):
    shardflow.convert(save_job(tmp_path / "job"), out / "iter_000000100")
    request = sweep_request(shardflow.Recipe(source=tmp_path / "job", dest=out), None, None, 0)
    assert [status.outcome for status in Backlog(request).statuses] == ["already-published"]


def test_a_head_is_never_cut(whole, out):
    assert shardflow.inspect(whole).layouts[LAYOUT] == (1, 2, 4, 8)
    assert_refused("across 1, 2, 4 or 8 ranks.*8 heads do not divide by 16", whole, out, tp=16)


def test_half_of_the_ranks_are_not_taken_for_all(tmp_path, out):
    job = save_job(tmp_path / "job")
    for rank in (2, 3):
        job.with_name(f"iter_000000100_model_mp_{rank}.pt").unlink()
    assert_refused("should have 4 ranks by the shapes of its attention", job, out)


@pytest.mark.parametrize(
    ("ema", "message"),
    [(None, "the source has no EMA"), (EMA | {"net.other.bias": torch.ones(4)}, "it has no such weight")],
)
def test_an_ema_that_cannot_be_taken(tmp_path, out, ema, message):
    assert_refused(message, save_job(tmp_path / "job", ema=ema), out, layout_option="weights=ema")


def test_another_model_is_refused(cosmos, out):
    assert_refused("none of the keys by which cosmos-diffusion splits", cosmos, out, layout=LAYOUT, tp=2)


@pytest.mark.parametrize("options", [{}, {"tp": 2, "split": "*layer1.weight:0", "replicate": "*"}])
def test_a_request_that_needs_no_rules_of_ours_stays_plain(whole, out, options):
    assert shardflow.convert(whole, out, **options).layout == "plain"
