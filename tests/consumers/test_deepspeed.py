"""ZeRO checkpoints against what DeepSpeed itself held when it saved them."""

import json
import os

import pytest

from tests.consumers import running
from tests.oracles import zero

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    def run_batch(root, ranks):
        jobs = [{"out": root / name, "settings": json.dumps(each)} for name, each in zero.VARIANTS.items()]
        running.run("deepspeed", "deepspeed", root, jobs, ranks=ranks)
        if ranks == 3 and os.environ.get("REWRITE_DIGESTS"):
            zero.pack(root)

    return running.batches(tmp_path_factory, run_batch)


@pytest.mark.parametrize("name", zero.VARIANTS)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_masters_and_moments_are_deepspeeds(trained, ranks, name):
    run = trained(ranks) / name
    zero.assert_as_held(run, run)
    if zero.VARIANTS[name].get("universal"):
        zero.assert_as_held(run / "latest_universal", run)
