"""Checkpoints that DeepSpeed saved. `make test-consumers` makes them all, and the archive keeps a few."""

import tarfile
from pathlib import Path

import torch

import shardflow
from tests.checkpoints import assert_same

ARCHIVE = Path(__file__).with_name("zero_checkpoints.tar.xz")
_BF16 = {"bf16": {"enabled": True}}
_ALL = {"tied": True, "frozen": True}
VARIANTS = {
    "stage1": {"stage": 1, **_ALL},
    "stage2": {"stage": 2, "universal": True, "config": _BF16, **_ALL},
    "stage3": {"stage": 3, "universal": True, "config": _BF16, **_ALL},
    "stage2-plain": {"stage": 2, "universal": True},
    "stage3-plain": {"stage": 3, "universal": True},
    "experts": {"stage": 3, "experts": True, "tied": True},
    "round-robin": {"stage": 2, "zero": {"round_robin_gradients": True}},
    "elastic": {"stage": 2, "zero": {"elastic_checkpoint": True}},
    "aligned": {"stage": 2, "zero": {"parameter_alignment": True}},
    "bf16-optimizer": {"stage": 1, "config": _BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}},
}
ARCHIVED = ["stage1", "stage2", "stage3"]
"""At three ranks."""


def pack(root):
    def without_owner(member):
        is_script = member.name.endswith(".py")  # DeepSpeed copies its own there
        return None if is_script else member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in (each for variant in ARCHIVED for each in (variant, f"{variant}.pt")):
            archive.add(root / name, name, filter=without_owner)


def unpack(root):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root, filter="data")
    return root


def held(run):
    return torch.load(f"{run}.pt")


def assert_as_held(source, run, **options):
    """The weights and both moments, bit for bit."""
    assert_same(shardflow.load(source, source_layout="plain", **options), held(run)["model"])
    state = shardflow.load(source, select="optimizer", source_layout="plain", **options)
    assert_same(
        {key: each for key, each in state.items() if not key.endswith(".step")}, held(run)["optimizer"]
    )
