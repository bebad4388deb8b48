"""What the consumers accepted, in a form that can be checked without them.

For `vllm` and `sglang`, and for Megatron's `torch` ranks, a digest is of a file that the consumer saved
itself. For `megatron`, `torchtitan` and `meta` it is of our own release, and is taken only after the consumer
has computed transformers' logits from that release.

`REWRITE_DIGESTS=1 make test-consumers` takes them anew; without the variable it checks them.
"""

import hashlib
import io
import json
import os
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from tests import checkpoints
from tests.consumers import cases

FILE = Path(__file__).parent.parent / "oracles" / "consumer_digests.json"
_NOTES = ("params.json", "metadata.json", "latest_checkpointed_iteration.txt")


def ranks_key(case):
    return f"{case}-torch"


KEYS = sorted([*map(str, cases.DIGESTED), *map(ranks_key, cases.MEGATRON_RANKS)])


def committed():
    return json.loads(FILE.read_text())


def check(key, folder):
    """Hold the committed digests to a folder that a consumer has vouched for, if it has any."""
    if key not in KEYS:
        return
    found = of_folder(folder)
    if os.environ.get("REWRITE_DIGESTS") == "1":
        known = committed() | {key: found}
        lines = [f"{json.dumps(name)}: {json.dumps(known[name])}" for name in KEYS if name in known]
        FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    assert found == committed().get(key)


def of_folder(folder):
    """Keys, dtypes, shapes and bytes, file by file. All of a DCP counts as its `.metadata`."""
    contents = {path.relative_to(folder).as_posix(): _content(path) for path in sorted(folder.rglob("*"))}
    return {name: _digest(content) for name, content in contents.items() if content is not None}


def _content(path):
    if path.name in _NOTES:
        return json.loads(path.read_text()) if path.suffix == ".json" else {"text": path.read_text()}
    if path.name == ".metadata":
        return _read_dcp(path.parent)
    if path.name == "model_optim_rng.pt":
        # The args beside the model name classes that only Megatron has.
        stand_ins = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Unread, name) for name in stand_ins]):
            model = torch.load(path, weights_only=True)["model"]
        return {key: tensor for key, tensor in model.items() if not key.endswith("._extra_state")}
    if path.suffix == ".safetensors":
        return widened(checkpoints.read(path))
    return checkpoints.read(path) if path.suffix in (".pth", ".pt") else None


def widened(tensors):
    """SGLang saves the sinks of gpt-oss in bfloat16 whatever the model's dtype, and loads them in any."""
    return {key: tensor.float() if key.endswith(".sinks") else tensor for key, tensor in tensors.items()}


class _Unread:
    def __init__(self, *_):
        pass


def _read_dcp(folder):
    state = {
        key: torch.empty(item.size, dtype=item.properties.dtype)
        if isinstance(item, dcp.TensorStorageMetadata)
        else io.BytesIO()
        for key, item in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items()
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(state, checkpoint_id=folder)
    return state


def _digest(content):
    digest = hashlib.sha256()
    for key, value in sorted(content.items()):
        if isinstance(value, torch.Tensor):
            dtype, shape, data = checkpoints.bits(value)
            digest.update(json.dumps([key, str(dtype), shape]).encode() + data)
        else:
            digest.update(json.dumps([key, value]).encode())
    return digest.hexdigest()[:12]
