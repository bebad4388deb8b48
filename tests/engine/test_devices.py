import pytest
import torch

import shardflow


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"device": "cuda:1", "dry_run": True}])
def test_cuda_where_there_is_none(cosmos, out, monkeypatch, options):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(shardflow.RequestError, match=f"cannot use --device {options['device']}: torch"):
        shardflow.convert(cosmos, out, **options)
    assert not out.exists()


def test_auto_takes_what_there_is(cosmos, out):
    assert shardflow.convert(cosmos, out).device == ("cuda:0" if torch.cuda.is_available() else "cpu")


def test_the_callers_torch_settings_survive(cosmos, out):
    threads = torch.get_num_threads()
    with torch.inference_mode():
        shardflow.convert(cosmos, out, tp=2)
        assert shardflow.load(out)["model.norm.weight"].shape == (48,)
    assert torch.get_num_threads() == threads
