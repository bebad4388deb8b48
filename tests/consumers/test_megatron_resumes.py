"""Runs go to and from megatron-core's own optimizers, and take their next step as if they never stopped."""

import pytest
import torch

import shardflow
from tests.checkpoints import assert_same, save_json
from tests.consumers import running
from tests.oracles import resuming

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MEGATRON = {"layout": "megatron", "layout_option": "spec=local"}
MESHES = {
    "tp2": ({"tp": 2}, ["llama", "qwen2", "qwen3_tied"]),
    "pp2-dp2": ({"pp": 2, "dp": 2}, ["llama", "llama_tied", "qwen3_moe"]),
    "ep2": ({"ep": 2}, ["qwen3_moe", "mixtral"]),
}
SAVED = [(sharding, dtype) for sharding in ("fully_reshardable", "none") for dtype in ("float32", "bfloat16")]
DENSE_AND_EXPERTS = [("qwen3_tied", {"dp": 2}), ("qwen3_moe", {"ep": 2})]


def train(root, name, jobs, **mesh):
    torch.save([resuming.batch(step) for step in range(5)], root / "batches.pt")
    config = save_json(resuming.config_of(name), root / name / "config.json")
    jobs = [{"config": config, "batches": root / "batches.pt"} | job for job in jobs]
    running.run("megatron_training", "megatron", root, jobs, **mesh)


def uninterrupted(name, steps):
    model = resuming.model_of(name)
    return resuming.take_steps(model, *resuming.optimizer_of(model), range(steps))


def resumed_in_torch(name, source, out):
    shardflow.convert(source, out, training_state=True, layout="hf", format="dcp", model=out.parent / name)
    shardflow.verify(out, against=source)
    return resuming.resume_with_torch(resuming.model_of(name, trained=False), out)


@pytest.mark.parametrize(("mesh", "name"), [(mesh, name) for mesh in MESHES for name in MESHES[mesh][1]])
def test_there_and_back(tmp_path, out, mesh, name):
    """The release is written for one mesh, and loaded at another."""
    sizes, first, release = MESHES[mesh][0], tmp_path / "first", tmp_path / "release"
    resuming.train_with_torch(resuming.model_of(name), resuming.save_as_dcp(first))
    options = {"ep": 4 if "ep" in sizes else 1, "global_batch_size": resuming.BATCH}
    shardflow.convert(first, release, training_state=True, **MEGATRON, **options)
    job = {"model": release, "until": 3, "out": tmp_path / "after", "override": True}
    train(tmp_path, name, [job], **sizes)
    resuming.assert_close(resumed_in_torch(name, tmp_path / "after", out), uninterrupted(name, 4))


@pytest.fixture(scope="module")
def own_runs(tmp_path_factory):
    """Each optimizer is saved after two steps and after three. The first goes through shardflow and on."""

    def run_batch(root, number):
        name, mesh = DENSE_AND_EXPERTS[number]
        resuming.model_of(name).save_pretrained(root / name)
        start = shardflow.convert(root / name, root / "start", **MEGATRON).dest
        first, second = [], []
        for sharding, dtype in [*SAVED, ("dp_reshardable", "float32")]:
            job, run = {"model": start, "sharding": sharding, "dtype": dtype}, f"{sharding}-{dtype}"
            first += [job | {"until": until, "out": root / f"{run}-{until}"} for until in (2, 3)]
        train(root, name, first, **mesh)
        for sharding, dtype in SAVED:
            run, options = root / f"{sharding}-{dtype}", {"ep": mesh.get("ep", 1), "dtype": dtype}
            shardflow.convert(f"{run}-2", f"{run}-release", training_state=True, **MEGATRON, **options)
            second.append({"model": f"{run}-release", "dtype": dtype, "until": 3, "out": f"{run}-resumed"})
        train(root, name, second, **mesh)

    return running.batches(tmp_path_factory, run_batch)


@pytest.mark.parametrize(("sharding", "dtype"), SAVED)
@pytest.mark.parametrize("number", [0, 1], ids=["dense", "experts"])
def test_megatron_resumes_its_own_run_exactly(own_runs, tmp_path, number, sharding, dtype):
    def masters(run):
        source = own_runs(number) / f"{sharding}-{dtype}-{run}"
        return shardflow.load(shardflow.convert(source, tmp_path / run, training_state=True).dest)

    found = masters("resumed")
    assert {each.dtype for each in found.values()} == {torch.float32}
    assert_same(found, masters("3"))


@pytest.mark.parametrize("sharding", ["fully_reshardable", "none"])
@pytest.mark.parametrize("number", [0, 1], ids=["dense", "experts"])
def test_torch_resumes_megatrons_run(own_runs, number, sharding):
    root, name = own_runs(number), DENSE_AND_EXPERTS[number][0]
    found = resumed_in_torch(name, root / f"{sharding}-float32-2", root / f"{sharding}-in-torch")
    resuming.assert_close(found, uninterrupted(name, 3))


@pytest.mark.parametrize("number", [0, 1], ids=["dense", "experts"])
def test_the_default_type_is_refused_with_the_way_to_save_it_again(own_runs, out, number):
    with pytest.raises(shardflow.RequestError, match=r"(?s)dp_reshardable.*optim-fully-reshardable"):
        shardflow.convert(own_runs(number) / "dp_reshardable-float32-2", out, training_state=True)
