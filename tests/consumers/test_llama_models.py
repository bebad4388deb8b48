"""The meta layout against Meta's own Llama 3 code, which builds its model from params.json alone."""

import pytest

import shardflow
from tests.checkpoints import save_json
from tests.consumers import cases, digests, running
from tests.oracles import tiny_models

# As in Meta's releases, the MLP's width follows from a multiplier and a rounding.
PARAMS = {
    "dim": 64,
    "n_layers": 2,
    "n_heads": 8,
    "n_kv_heads": 2,
    "vocab_size": 300,
    "ffn_dim_multiplier": 1.3,
    "multiple_of": 32,
    "norm_eps": 1e-4,
    "rope_theta": 50000.0,
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory, models):
    def run_batch(root, tp):
        save_json(PARAMS, root / "theirs" / "params.json")
        jobs = [{"do": "save", "model": root / "theirs", "out": root / "theirs.logits"}]
        for case in (case for case in cases.META if case.tp == tp):
            release = case.convert(models, root / str(case))
            jobs.append({"do": "logits", "model": release, "out": f"{release}.logits"})
        running.run("llama_models", "llama-models", root, jobs, tp=tp)

    return running.batches(tmp_path_factory, run_batch)


@pytest.mark.parametrize("case", cases.META, ids=str)
def test_metas_code_loads_ours(batch, models, assert_logits, case):
    assert_logits("llama-models", batch(case.tp) / f"{case}.logits", tiny_models.folder(models, case.model))
    digests.check(str(case), batch(case.tp) / str(case))


@pytest.mark.parametrize("tp", [1, 2])
def test_we_read_metas_by_its_params_alone(batch, assert_logits, out, tp):
    shardflow.convert(batch(tp) / "theirs", out, layout="hf")
    assert_logits("llama-models", batch(tp) / "theirs.logits", out)
