"""Why no table holds for a checkpoint, and what would help: a sentence for whichever error follows."""

from shardflow.index.entries import Rank
from shardflow.layouts.hf import HF
from shardflow.layouts.layout import Layout
from shardflow.layouts.settings import Settings
from shardflow.mapping.table_use import is_a_consumers
from shardflow.models.configs import HF_FAMILIES, Config
from shardflow.models.table_files import family_file
from shardflow.source.sidecars import Description
from shardflow.wording import either


def why_no_table(
    layout: Layout, target: Layout | None, description: Description, settings: Settings | None, rank: Rank
) -> str:
    if layout.declaration is not None and not layout.table.has_file:
        return ""
    if settings is not None and settings.config is None:
        reasons = " and ".join(settings.gaps)
        return f"{layout.name}'s table does not hold for it: by {settings.origin}, {reasons}."
    if description.config is not None and layout.sidecars:
        return _no_table_for(description.config, layout, target)
    if layout.holds("cosmos"):
        return "Its shapes do not tell the size of a head. Give --model: a preset or a params.json."
    if layout.detection.needs_description:
        return layout.detection.needs_description
    if any(key.endswith(".self_attn.o_proj.weight") for key in rank):
        return "Its keys are transformers', but no config.json tells its heads. Give one with --model."
    return "Its keys match no layout."


def _no_table_for(config: Config, own: Layout, target: Layout | None) -> str:
    """Between hf and a consumer's layout, it is the consumer that matters."""
    family = config["model_type"]
    layout = target if own is HF and target and is_a_consumers(target) else own
    only, classes = family_file(family).model_class, config.get("architectures")
    if layout is HF:
        reason = f"There is no table for {family} models in hf, only for {either(HF_FAMILIES)}."
    elif not layout.holds(family):
        reason = (
            f"There is no table for {family} models in {layout.name}, only for {either(layout.families)}."
        )
    elif only and classes and classes != [only]:
        reason = f"The table for {family} is only for {only}, and the config's architectures are {classes}."
    else:
        reason = "Its table is not used for ranks that are cut by rules of your own."
    return reason + " --layout transformers cuts any type for which transformers has a plan." * (own is HF)
