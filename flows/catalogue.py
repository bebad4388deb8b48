"""The four deployments. `shardflow serve` registers these, and a test holds prefect.yaml against them."""

from typing import Any

from prefect import Flow

from shardflow.flows.audit import audit
from shardflow.flows.compare import compare
from shardflow.flows.convert import convert
from shardflow.flows.sweep import sweep

TAGS = ["shardflow"]
DEPLOYMENTS: list[tuple[Flow[..., Any], str]] = [
    (convert, "on-demand"),
    (sweep, "scheduled"),
    (compare, "on-demand"),
    (audit, "scheduled"),
]
