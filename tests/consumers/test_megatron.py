"""The megatron layout against megatron-core's own GPT model."""

from typing import NamedTuple

import pytest

import shardflow
from tests.checkpoints import assert_same, read
from tests.consumers import cases, digests, running
from tests.consumers.cases import Case
from tests.oracles import tiny_models


class Mesh(NamedTuple):
    tp: int
    pp: int
    first_stage_layers: int | None = None

    def __str__(self):
        return f"at-tp{self.tp}-pp{self.pp}" + ("-uneven" if self.first_stage_layers else "")


UNEVEN = Mesh(1, 2, first_stage_layers=1)
ELSEWHERE = [
    (Case("megatron", "llama_tied"), Mesh(2, 2)),
    (Case("megatron", "qwen3", 2), Mesh(4, 1)),
    (Case("megatron", "qwen2", 4), Mesh(1, 1)),
    (Case("megatron", "llama", 4), Mesh(2, 1)),
    (Case("megatron", "llama_5_layers", 1, 2), UNEVEN),
    (Case("megatron", "qwen3_tied", 2, 2), UNEVEN),
]
LOADS = [(case, Mesh(case.tp, case.pp)) for case in cases.MEGATRON] + ELSEWHERE
SAVES = [
    (model, form, mesh)
    for mesh in (Mesh(2, 2), UNEVEN)
    for model in cases.MEGATRON_MODELS
    for form in ("torch_dist", "torch")
]


@pytest.fixture(scope="module")
def batch(tmp_path_factory, models):
    def job(do, name, **fields):
        return {"do": do, "config": tiny_models.folder(models, name) / "config.json"} | fields

    def run_batch(root, mesh):
        jobs = []
        for case in (case for case, where in LOADS if where == mesh):
            release = case.convert(models, root / str(case))
            jobs.append(job("logits", case.model, model=release, out=f"{release}.logits"))
            if case in cases.MEGATRON_RANKS:
                out = root / digests.ranks_key(case)
                jobs.append(
                    job("save", case.model, model=release, format="torch", out=out, logits=f"{out}.logits")
                )
        for model, form in ((model, form) for model, form, where in SAVES if where == mesh):
            out = root / f"{model}-{form}"
            jobs.append(job("save", model, format=form, out=out, logits=f"{out}.logits"))
        running.run("megatron", "megatron", root, jobs, **mesh._asdict())

    return running.batches(tmp_path_factory, run_batch)


@pytest.mark.parametrize("case", cases.MEGATRON, ids=str)
def test_megatron_loads_ours(batch, models, assert_logits, case):
    root = batch(Mesh(case.tp, case.pp))
    assert_logits("megatron", root / f"{case}.logits", tiny_models.folder(models, case.model))
    digests.check(str(case), root / str(case))


@pytest.mark.parametrize(("case", "mesh"), ELSEWHERE, ids=str)
def test_megatron_loads_ours_at_another_mesh(batch, models, assert_logits, case, mesh):
    assert_logits("megatron", batch(mesh) / f"{case}.logits", tiny_models.folder(models, case.model))


@pytest.mark.parametrize(("model", "form", "mesh"), SAVES, ids=str)
def test_we_read_megatrons_by_its_args_alone(batch, assert_logits, out, model, form, mesh):
    shardflow.convert(batch(mesh) / f"{model}-{form}", out, layout="hf")
    assert_logits("megatron", batch(mesh) / f"{model}-{form}.logits", out)


@pytest.mark.parametrize("case", cases.MEGATRON_RANKS, ids=str)
def test_ours_saved_again_as_ranks_goes_back_to_the_original(batch, out, case):
    ranks = batch(Mesh(case.tp, case.pp)) / digests.ranks_key(case)
    shardflow.convert(ranks, out, layout="hf")
    assert_same(read(out / "model.safetensors"), tiny_models.state(case.model))
    digests.check(digests.ranks_key(case), ranks)
