"""Reshard model checkpoints by streaming, and verify each weight against the source."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardflow.api import compare, convert, inspect, iter_load, load, verify
    from shardflow.errors import RequestError, ShardflowError, StorageError, VerificationError
    from shardflow.operations.load_planner import RenameLoadPlanner
    from shardflow.parallel_dims import ParallelDims
    from shardflow.schema.recipe import Recipe
    from shardflow.schema.results import Comparison, Conversion, Inspection, Verification

__all__ = [
    "Comparison",
    "Conversion",
    "Inspection",
    "ParallelDims",
    "Recipe",
    "RenameLoadPlanner",
    "RequestError",
    "ShardflowError",
    "StorageError",
    "Verification",
    "VerificationError",
    "compare",
    "convert",
    "inspect",
    "iter_load",
    "load",
    "verify",
]
_HOMES = ("errors", "parallel_dims", "schema.recipe", "schema.results", "api", "operations.load_planner")
"""From the quickest to import to the slowest."""


def __getattr__(name: str) -> Any:
    """Export on first use, so that importing the package costs nothing."""
    if name in __all__:
        for module in _HOMES:
            if (value := getattr(importlib.import_module(f"shardflow.{module}"), name, None)) is not None:
                return value
    raise AttributeError(f"module 'shardflow' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
