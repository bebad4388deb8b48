"""An output with quantised matrices, whether it keeps the source's or makes its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardflow.index.dtypes import DTYPES
from shardflow.index.schemes import Scheme
from shardflow.layouts import LAYOUTS
from shardflow.layouts.hf import HF
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.keymap import Arrangement
from shardflow.mapping.unpacking import model_dtype
from shardflow.models.quantisation import written_scheme
from shardflow.planning.casting import kept_parts
from shardflow.planning.kept_matrices import with_slots
from shardflow.planning.quantising import quantised
from shardflow.schema.recipe import Recipe
from shardflow.wording import Problem, either, some


def with_quantised_matrices(
    mapped: MappedSource, after: Arrangement, recipe: Recipe, problems: list[Problem]
) -> tuple[MappedSource, Arrangement]:
    """`after` has the plain matrices. Both come back as they are if the output has no quantised ones."""
    quantisation = mapped.quantisation
    if recipe.quantize:
        stated = model_dtype(mapped.identity.description, mapped.remapped.ranks[0])
        dtype = DTYPES[recipe.dtype] if recipe.dtype else stated
        schemes, strays = [written_scheme(recipe.quantize, dtype)], []
    elif quantisation and quantisation.is_kept:
        dtype, schemes = quantisation.dtype, list(dict.fromkeys(each.scheme for each in quantisation.origins))
        strays = sorted(
            quantisation.attention_scales.origins.keys() - {each.key for each in quantisation.unset_scales}
        )
    else:
        return mapped, after

    support = after.layout.quantised
    if support is None or (faults := list(_objections(mapped, after, schemes, strays))):
        holders = either(name for name, layout in LAYOUTS.items() if layout.quantised)
        advice = "" if recipe.quantize else " --dequantize makes them plain."
        problems += (
            faults
            if support
            else [f"quantised weights go only to {holders}, not to {after.layout.name}.{advice}"]
        )
        return mapped, after
    after = replace(after, constants=(*after.constants, *support.constants(after.constants, dtype)))
    mapped = replace(mapped, warnings=[*mapped.warnings, *filter(None, [support.doubt])])
    if recipe.quantize:
        kept = kept_parts((*mapped.arrangement.rows, *after.rows), recipe, problems)
        return quantised(mapped, after, recipe.quantize, schemes[0], kept, problems)
    assert quantisation is not None
    return with_slots(mapped, quantisation, after, recipe, problems)


def _objections(
    mapped: MappedSource, after: Arrangement, schemes: Sequence[Scheme], strays: Sequence[str]
) -> Iterator[Problem]:
    if (support := after.layout.quantised) is None:
        return
    yield from filter(None, (support.objection(scheme, mapped.identity.model) for scheme in schemes))
    experts = after.form.options.get("experts", "separate")
    if after.layout is HF and experts not in ("separate", mapped.arrangement.form.options.get("experts")):
        yield f"with experts={experts}, transformers would load quantised experts without their scales"
    if strays and not support.takes_strays:
        yield f"{after.layout.name} has no place for the scales of a KV cache: {some(strays, 2)}"
