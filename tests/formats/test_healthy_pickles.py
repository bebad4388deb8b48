"""What torch wrote whole is never called damaged."""

import torch

import shardflow
from tests.checkpoints import assert_same, save


class Trainer:
    class Settings:
        """Protocol 2 pickles a nested class as a call of getattr."""


def test_an_instance_of_a_nested_class_beside_the_weights(tmp_path):
    weights = {"w": torch.ones(2)}
    assert_same(shardflow.load(save(weights | {"settings": Trainer.Settings()}, tmp_path / "m.pt")), weights)
