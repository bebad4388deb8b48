"""Reading what shardflow wrote with the libraries' own loaders, and expecting it to refuse."""

import warnings

import pytest
import torch
from torch.distributed import checkpoint

import shardflow
from tests.checkpoints import read


def ranks_of(result):
    """Counted on through the stages."""
    ranks = {}
    for file in (file for file in result.files if file.role == "weights"):
        ranks.setdefault(file.rank, {}).update(read(f"{result.dest}/{file.name}"))
    return [ranks[rank] for rank in sorted(ranks)]


def read_dcp(folder):
    entries = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {
        k: torch.empty(e.size, dtype=e.properties.dtype) for k, e in entries.items() if hasattr(e, "size")
    }
    with warnings.catch_warnings(action="ignore"):
        checkpoint.load(state, checkpoint_id=folder, no_dist=True)
    return state


def save_dcp(state, folder):
    with warnings.catch_warnings(action="ignore"):
        checkpoint.save(state, checkpoint_id=folder, no_dist=True)
    return folder


def loaded(source, **options):
    """As transformers' state dict, unless the options say otherwise."""
    with warnings.catch_warnings(action="ignore"):
        return shardflow.load(source, **{"layout": "hf"} | options)


def assert_refused(message, source, dest, **options):
    with pytest.raises(shardflow.RequestError, match=f"(?s){message}"):
        shardflow.convert(source, dest, **options)
    assert not dest.exists()
