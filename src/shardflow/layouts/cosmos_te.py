"""Cosmos-Predict1 autoregressive models in the transformer_engine backend, which is always half-split."""

from dataclasses import replace

from shardflow.layouts.cosmos import COSMOS, usage
from shardflow.layouts.layout import Detection, DetectionHints


def _recognises(hints: DetectionHints) -> bool:
    outer = any(
        key.removeprefix("model.") in ("tok_embeddings.weight", "output.weight") for key in hints.rank
    )
    return outer and hints.has(".self_attention.layernorm_qkv.query_weight")


COSMOS_TE = replace(
    COSMOS,
    name="cosmos-te",
    usage=lambda release: usage(release, "transformer_engine"),
    detection=Detection(_recognises),
)
