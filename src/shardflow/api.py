"""The public calls. Their options are the fields of Recipe, and docs/options.md lists them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardflow.operations.inspection import inspect_source
from shardflow.operations.releases import verify_release
from shardflow.pipeline.job import Job
from shardflow.pipeline.stages import run_all
from shardflow.progress import Silent
from shardflow.schema.keywords import CompareOptions, ConvertOptions, InspectOptions, LoadOptions, Url
from shardflow.schema.recipe import Recipe, refuse_output_options
from shardflow.schema.results import Comparison, Conversion, Inspection, Verification

if TYPE_CHECKING:
    from typing import Unpack

    import torch
else:  # Prefect and pydantic read annotations too, and must leave the options for the recipe to check
    Unpack = defaultdict(lambda: Any)


StateDict = Mapping[str, Any]


def convert(
    source: Url | Recipe | StateDict, dest: Url | None = None, **options: Unpack[ConvertOptions]
) -> Conversion:
    """Fetch, remap, shard, verify and publish. With a Recipe, `dest` and the options override its fields.

    The source may be a state dict in memory. `model` then gives its config.

    >>> release = shardflow.convert("model.pt", "out", tp=2, dtype="float16")
    >>> [file.name for file in release.files if file.role == "weights"]
    ['model_model_mp_0.pt', 'model_model_mp_1.pt']
    """
    given = (
        source.model_dump(exclude_unset=True) if isinstance(source, Recipe) else {"source": _url_of(source)}
    )
    recipe = Recipe(**given | dict(options) | ({} if dest is None else {"dest": dest}))
    return run_all(recipe, Silent(), source if isinstance(source, Mapping) else None)


def inspect(
    source: Url, *, clip: str | tuple[int, ...] | None = None, **options: Unpack[InspectOptions]
) -> Inspection:
    """Describe a checkpoint or a tokenizer from its headers. `clip` is the size of a tokenizer's input.

    >>> shardflow.inspect("model.pt").legal_tp
    (1, 2, 4)
    """
    refuse_output_options("inspect", options)
    return inspect_source(Recipe(source=source, **options), clip)


def verify(
    release: Url,
    against: Url | None = None,
    *,
    device: str = "auto",
    memory: int | str = "512MiB",
    source_option: dict[str, Any] | None = None,
    dest_option: dict[str, Any] | None = None,
    average_with: Url | Sequence[Url] | None = None,
    adapter: Url | Sequence[Url] | None = None,
) -> Verification:
    """Check a release's checksums and, given its source, every byte. A fault raises VerificationError.

    Its other inputs are read where they were. `average_with` and `adapter` say where they have moved to."""
    request = Recipe(
        source=release,
        device=device,
        memory=memory,
        source_option=source_option,
        dest_option=dest_option,
        average_with=average_with,
        adapter=adapter,
    )
    return verify_release(request, None if against is None else os.fspath(against), Silent())


def compare(
    a: Url, b: Url, *, atol: float | None = None, rtol: float | None = None, **options: Unpack[CompareOptions]
) -> Comparison:
    """Any two checkpoints, byte for byte unless a tolerance is given. A difference raises nothing.

    >>> release = shardflow.convert("model.pt", "tp4", tp=4)
    >>> shardflow.compare("model.pt", release.dest, memory="64MiB").equal
    True
    """
    from shardflow.operations.comparing.findings import compare_sources

    return compare_sources(a, b, atol, rtol, dict(options), Silent())


def load(
    url: Url | StateDict,
    *,
    tp: int = 1,
    rank: int = 0,
    layout: Url | None = None,
    device: str | torch.device = "cpu",
    **options: Unpack[LoadOptions],
) -> dict[str, torch.Tensor]:
    """One rank's state dict, as `convert` would write it. Reads only what that rank needs; writes nothing.

    The source may be a state dict in memory, which stays as it is.

    >>> state = shardflow.load("model.pt", tp=2, rank=1, dtype="float32")
    >>> state["model.layers.0.attention.wq.weight"].dtype
    torch.float32
    """
    from shardflow.operations.load import load_rank

    return load_rank(_loading(url, {"tp": tp, "layout": layout, "device": device}, options), rank)


def iter_load(
    url: Url | StateDict,
    *,
    tp: int = 1,
    rank: int = 0,
    layout: Url | None = None,
    device: str | torch.device = "cpu",
    **options: Unpack[LoadOptions],
) -> Iterator[tuple[str, torch.Tensor]]:
    """The keys and tensors that `load` gives, one at a time, so that the rank need never be whole in memory.

    >>> next(shardflow.iter_load("model.pt", tp=2, rank=1))[0]
    'model.tok_embeddings.weight'
    """
    from shardflow.operations.load import iterate_rank

    return iterate_rank(_loading(url, {"tp": tp, "layout": layout, "device": device}, options), rank)


def _loading(source: Url | StateDict, own: dict[str, Any], options: LoadOptions) -> Job:
    refuse_output_options("load", options)
    recipe = Recipe(source=_url_of(source), **own, **options)
    return Job(recipe, state=source if isinstance(source, Mapping) else None)


def _url_of(source: Url | StateDict) -> Url:
    return os.curdir if isinstance(source, Mapping) else source
