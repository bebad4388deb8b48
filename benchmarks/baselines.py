"""What people run today: load the checkpoint, chunk it, save each rank. Nothing is verified.

Usage: python -m benchmarks.baselines views|clones SOURCE DEST TP
       python -m benchmarks.baselines bucket SOURCE_URL DEST_URL TP FOLDER
"""

import os
import sys
import tempfile
from collections.abc import Iterator

import torch

_BY_ROWS = ("tok_embeddings", "output", "wq", "wk", "wv", "w1", "w3")
_BY_COLUMNS = ("wo", "w2")


def ranks(source: str, tp: int, clone: bool) -> Iterator[dict[str, torch.Tensor]]:
    """Without `clone`, torch.save writes the whole storage behind each view, as in NVIDIA's script."""
    state = torch.load(source, map_location="cpu", mmap=True)
    for rank in range(tp):
        shard = {}
        for key, tensor in state.items():
            module = key.split(".")[-2]
            if module in _BY_ROWS + _BY_COLUMNS:
                tensor = tensor.chunk(tp, 0 if module in _BY_ROWS else 1)[rank]
            shard[key] = tensor.clone(memory_format=torch.contiguous_format) if clone else tensor
        yield shard


def on_disk(kind: str, source: str, dest: str, tp: str) -> None:
    for rank, shard in enumerate(ranks(source, int(tp), clone=kind == "clones")):
        torch.save(shard, f"{dest}/model_model_mp_{rank}.pt")
        shard.clear()
    os.sync()


def between_buckets(source: str, dest: str, tp: str, folder: str) -> None:
    """With s3fs's get and put, which move parts in parallel, and with no sync of the local files."""
    import s3fs

    store = s3fs.S3FileSystem()
    with tempfile.TemporaryDirectory(dir=folder) as work:
        store.get(source, f"{work}/model.pt")
        for rank, shard in enumerate(ranks(f"{work}/model.pt", int(tp), clone=True)):
            torch.save(shard, f"{work}/rank.pt")
            shard.clear()
            store.put(f"{work}/rank.pt", f"{dest}/model_model_mp_{rank}.pt")


if __name__ == "__main__":
    between_buckets(*sys.argv[2:]) if sys.argv[1] == "bucket" else on_disk(*sys.argv[1:])
