"""What each rank holds under transformers' own tensor and expert parallelism: live names, and no padding."""

from dataclasses import replace

from shardflow.layouts.hf import HF
from shardflow.layouts.layout import Layout, QuantisedSupport, Release
from shardflow.models.configs import class_stem


def _usage(release: Release) -> str:
    form, folder = release.form, release.folder
    if form.tp == 1:
        return (
            "These are the model's live names, for load_state_dict(..., strict=False).\n"
            "For from_pretrained and other readers, convert with --layout hf."
        )
    if release.family:
        model_class = release.family.model_class
    else:
        model_class = class_stem(release.model.family if release.model else "") + "ForCausalLM"
    sizes = f"tp_size={form.tp}" + (f", ep_size={form.ep}" if form.ep > 1 else "")
    module, load = ("torch", "load") if release.format == "torch" else ("safetensors.torch", "load_file")
    paths = [f"{folder}/{file}" for file in release.files]
    before, _, after = paths[0].rpartition("-tp-0-of-")
    return f"""Run this on each rank, under torchrun --nproc-per-node {form.tp}:
    import torch, {"" if module == "torch" else f"{module}, "}transformers
    config = transformers.AutoConfig.from_pretrained({folder!r})
    empty = dict(config=config, state_dict={{}}, distributed_config=transformers.DistributedConfig({sizes}))
    model = transformers.{model_class}.from_pretrained(None, **empty)
    state = model.state_dict()  # not loaded yet, so transformers reports every key as missing
    path = {f"{before}-tp-"!r} + str(torch.distributed.get_rank()) + {f"-of-{after}"!r}
    for key, tensor in {module}.{load}(path).items():
        (state[key].to_local() if hasattr(state[key], "to_local") else state[key]).copy_(tensor)"""


TRANSFORMERS = Layout(
    "transformers",
    HF.naming,
    _usage,
    format="safetensors",
    table=replace(HF.table, head_is_optional=False, derived=lambda family: family.live, has_ep=True),
    sidecars=HF.sidecars,
    quantised=QuantisedSupport(
        doubt="each rank dequantises to what transformers holds of the plain model. That transformers' "
        "quantised modules load these ranks is not proven"
    ),
)
