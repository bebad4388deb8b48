"""Files of ShardedTensors, as FSDP1 saves them."""

import shutil

import pytest

import shardflow
from tests.checkpoints import assert_same
from tests.oracles.training_jobs import llama


@pytest.mark.parametrize("name", ["", "model_rank1.pt"])
def test_the_ranks_give_the_whole_model(saved, name):
    assert_same(shardflow.load(saved / "fsdp1-sharded" / name), llama().state_dict())


def test_a_lost_rank_is_noticed(saved, tmp_path):
    folder = shutil.copytree(saved / "fsdp1-sharded", tmp_path / "copy")
    (folder / "model_rank3.pt").unlink()
    with pytest.raises(shardflow.RequestError, match="of 4 ranks, but has 3 files"):
        shardflow.load(folder)


def test_flat_parameters_are_refused_with_the_way_to_save_them(saved):
    with pytest.raises(shardflow.RequestError, match=r"_flat_param: .*no names.*SHARDED_STATE_DICT"):
        shardflow.load(saved / "fsdp1-flat")
