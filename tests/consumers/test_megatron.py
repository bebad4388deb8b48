"""The megatron layout against megatron-core's own GPT model."""

import itertools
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
    ep: int = 1
    etp: int | None = None
    vpp: int = 1
    first_stage_layers: int | None = None

    def __str__(self):
        return "at-" + "-".join(f"{axis}{size}" for axis, size in self.stated().items())

    def stated(self):
        usual = self._field_defaults
        return {axis: size for axis, size in self._asdict().items() if size != usual.get(axis)}


UNEVEN = Mesh(1, 2, first_stage_layers=1)
ELSEWHERE = [
    (Case("megatron", "llama_tied"), Mesh(2, 2)),
    (Case("megatron", "qwen3", 2), Mesh(4, 1)),
    (Case("megatron", "qwen2", 4), Mesh(1, 1)),
    (Case("megatron", "llama", 4), Mesh(2, 1)),
    (Case("megatron", "llama_5_layers", 1, 2), UNEVEN),
    (Case("megatron", "qwen3_tied", 2, 2), UNEVEN),
]
TE = "transformer_engine"
NARROW_EXPERTS = Mesh(2, 1, ep=2, etp=1)
VIRTUAL = Mesh(1, 2, vpp=2)
ELSEWHERE += [
    (Case("megatron", model, option=f"spec={TE}"), mesh)
    for model in ("mixtral", "deepseek_v3")
    for mesh in (NARROW_EXPERTS, VIRTUAL)
]
OURS = cases.MEGATRON + cases.MEGATRON_SPECS
LOADS = [(case, Mesh(*case.mesh)) for case in OURS] + ELSEWHERE
FORMATS = ("torch_dist", "torch")
MOE = [*cases.MEGATRON_MOE_MODELS, "deepseek_v3_tied"]
SAVES = [
    *itertools.product(cases.MEGATRON_MODELS, FORMATS, ["local"], [Mesh(2, 2), UNEVEN]),
    *itertools.product(MOE, FORMATS, ["local", TE], [Mesh(2, 1, 2), Mesh(1, 2, 2), VIRTUAL]),
    *itertools.product(["llama_tied", "qwen3"], FORMATS, ["local", TE], [VIRTUAL]),
    *itertools.product(MOE, ["torch_dist"], [TE], [NARROW_EXPERTS]),
    *itertools.product(
        ["qwen3_moe_unnormalised", "deepseek_v3_one_query_matrix", "deepseek_v3_yarn"],
        FORMATS,
        [TE],
        [Mesh(1, 1)],
    ),
]
UNREADABLE = ("mixtral", "torch", TE, NARROW_EXPERTS)


@pytest.fixture(scope="module")
def batch(tmp_path_factory, models):
    def job(do, name, **fields):
        return {"do": do, "config": tiny_models.folder(models, name) / "config.json"} | fields

    def run_batch(root, mesh):
        jobs = []
        for case in (case for case, where in LOADS if where == mesh):
            release = case.convert(models, root / str(case))
            spec = case.option.removeprefix("spec=") or "local"
            jobs.append(job("logits", case.model, model=release, out=f"{release}.logits", spec=spec))
            if case in cases.MEGATRON_RANKS:
                out = root / digests.ranks_key(case)
                jobs.append(
                    job("save", case.model, model=release, format="torch", out=out, logits=f"{out}.logits")
                )
        for model, form, spec, _ in (save for save in (*SAVES, UNREADABLE) if save[-1] == mesh):
            out = root / f"{model}-{form}-{spec}"
            jobs.append(job("save", model, format=form, spec=spec, out=out, logits=f"{out}.logits"))
        running.run("megatron", "megatron", root, jobs, **mesh.stated())

    return running.batches(tmp_path_factory, run_batch)


@pytest.mark.parametrize("case", OURS, ids=str)
def test_megatron_loads_ours(batch, models, assert_logits, case):
    root = batch(Mesh(*case.mesh))
    assert_logits("megatron", root / f"{case}.logits", tiny_models.folder(models, case.model))
    digests.check(str(case), root / str(case))


@pytest.mark.parametrize(("case", "mesh"), ELSEWHERE, ids=str)
def test_megatron_loads_ours_at_another_mesh(batch, models, assert_logits, case, mesh):
    assert_logits("megatron", batch(mesh) / f"{case}.logits", tiny_models.folder(models, case.model))


@pytest.mark.parametrize(("model", "form", "spec", "mesh"), SAVES, ids=str)
def test_we_read_megatrons_by_its_args_alone(batch, assert_logits, out, model, form, spec, mesh):
    saved = batch(mesh) / f"{model}-{form}-{spec}"
    shardflow.convert(saved, out, layout="hf")
    assert_logits("megatron", f"{saved}.logits", out)


def test_ranks_whose_experts_have_their_own_tp_are_refused(batch, out):
    *name, mesh = UNREADABLE
    with pytest.raises(shardflow.RequestError, match="read only from torch_dist"):
        shardflow.convert(batch(mesh) / "-".join(name), out, layout="hf")


@pytest.mark.parametrize("case", cases.MEGATRON_RANKS, ids=str)
def test_ours_saved_again_as_ranks_goes_back_to_the_original(batch, out, case):
    ranks = batch(Mesh(case.tp, case.pp)) / digests.ranks_key(case)
    shardflow.convert(ranks, out, layout="hf")
    assert_same(read(out / "model.safetensors"), tiny_models.state(case.model))
    digests.check(digests.ranks_key(case), ranks)
