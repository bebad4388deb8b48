"""The device under test. These tests need neither Prefect, s3fs nor conftest.py.

Where TEST_DEVICE is set, as by `make test-gpu`, a missing GPU is a failure and no reason to skip.
"""

import os

import pytest
import torch

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
needs_device = pytest.mark.skipif(
    "TEST_DEVICE" not in os.environ and not torch.cuda.is_available(), reason="no CUDA GPU on this machine"
)
only_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="only CUDA has streams and counts its memory")
WIDE = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 3001}
"""Makes a Llama that takes many windows."""


def on_host(pairs):
    return {key: tensor.cpu() for key, tensor in pairs}


def assert_same_bytes(found, expected, files):
    """Of these files in two folders."""
    for file in files:
        assert (found / file.name).read_bytes() == (expected / file.name).read_bytes()
