"""SGLang's `sharded_state`: vLLM's, without the scales, and with its own experts' names and stages."""

import shlex
from dataclasses import replace

from shardflow.layouts.layout import Detection, DetectionHints, Release, Variants, spread
from shardflow.layouts.settings import Sidecars
from shardflow.layouts.vllm import KEEP_THE_SIZE, VLLM


def _recognises(hints: DetectionHints) -> bool:
    return bool(VLLM.naming.match(hints.file)) and not VLLM.detection.recognises(hints)


def _usage(release: Release) -> str:
    form = release.form
    flags = f"--model-path {shlex.quote(release.folder)} --load-format sharded_state --tp-size {form.tp}"
    flags += f" --pp-size {form.pp}" if form.pp > 1 else ""
    flags += "".join(f" {flag}" for flag in release.flags)
    return f"python -m sglang.launch_server {flags}\n{KEEP_THE_SIZE}"


SGLANG = replace(
    VLLM,
    name="sglang",
    naming=replace(VLLM.naming, staged=None, hides_stages=True),
    usage=_usage,
    table=replace(VLLM.table, stages=lambda layers, pp: spread(layers, pp, range(pp - 1, -1, -1))),
    variants=Variants(),
    detection=Detection(_recognises),
    sidecars=Sidecars(needs_config=True),
    quantised=None,
)
