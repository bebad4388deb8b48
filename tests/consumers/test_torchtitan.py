"""The torchtitan layout, under each generation of its names, and `meta` against torchtitan's own models."""

import pytest

import shardflow
from tests.consumers import cases, digests, running
from tests.oracles import tiny_models

LOADS = [(version, case) for version, releases in cases.TORCHTITAN.items() for case in releases]
SAVES = [
    (version, model)
    for version, releases in cases.TORCHTITAN.items()
    for model in dict.fromkeys(case.model for case in releases)
    if (version, model) != ("0.2", "llama_tied")  # That release cannot tie a Llama.
]
META = [case for case in cases.META if case.tp == 1 and case.model.startswith("llama")]
# The last release whose Llama has Meta's very names.
META_VERSION = "0.2"


@pytest.fixture(scope="module")
def batch(tmp_path_factory, models):
    def job(do, name, **fields):
        return {"do": do, "config": tiny_models.folder(models, name) / "config.json"} | fields

    def run_batch(root, version):
        jobs = []
        for case in cases.TORCHTITAN[version]:
            release = case.convert(models, root / str(case))
            jobs.append(job("logits", case.model, model=release, out=f"{release}.logits"))
        for model in (model for saver, model in SAVES if saver == version):
            jobs.append(job("save", model, out=root / model, logits=root / f"{model}.logits"))
        for case in META if version == META_VERSION else []:
            file = case.convert(models, root / str(case)) / "consolidated.00.pth"
            jobs.append(job("meta_logits", case.model, model=file, out=root / f"{case}.logits"))
        running.run("torchtitan", f"torchtitan-{version}", root, jobs)

    return running.batches(tmp_path_factory, run_batch)


@pytest.mark.parametrize(("version", "case"), LOADS, ids=str)
def test_torchtitan_loads_ours(batch, models, assert_logits, version, case):
    source = tiny_models.folder(models, case.model)
    assert_logits(f"torchtitan {version}", batch(version) / f"{case}.logits", source)
    digests.check(str(case), batch(version) / str(case))


@pytest.mark.parametrize(("version", "model"), SAVES)
def test_we_read_torchtitans(batch, models, assert_logits, out, version, model):
    config = tiny_models.folder(models, model) / "config.json"
    shardflow.convert(batch(version) / model, out, layout="hf", model=config)
    assert_logits(f"torchtitan {version}", batch(version) / f"{model}.logits", out)


@pytest.mark.parametrize("case", META, ids=str)
def test_torchtitans_llama_loads_our_meta(batch, models, assert_logits, case):
    source = tiny_models.folder(models, case.model)
    assert_logits(f"torchtitan {META_VERSION}", batch(META_VERSION) / f"{case}.logits", source)
