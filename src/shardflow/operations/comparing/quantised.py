"""Comparing quantised checkpoints by value, where their stored tensors cannot be matched."""

from dataclasses import replace

from shardflow.errors import RequestError
from shardflow.index.dtypes import DTYPES
from shardflow.mapping.preparation import Prepared, unpacked
from shardflow.mapping.remap import Remapped
from shardflow.mapping.unpacking import commonest_float, sign_of_quantisation, stated_settings
from shardflow.models.configs import Config
from shardflow.source.fetched import Source


def by_value(sources: list[Source], remapped: list[Remapped], has_tolerance: bool) -> list[Prepared]:
    """Against a plain checkpoint, values are rounded to its dtype, as --dequantize would round them.

    A tolerance means nothing for codes and scales."""
    sides = [Prepared(*side) for side in zip(sources, remapped, strict=True)]
    signs = [sign_of_quantisation(each.source.description, each.remapped.ranks[0]) for each in sides]
    if not any(signs) or (all(signs) and not has_tolerance and _are_stored_alike(*sides)):
        return sides
    plain = [
        commonest_float(each.remapped.ranks[0]) for each, sign in zip(sides, signs, strict=True) if not sign
    ]
    try:
        return [
            _noted(
                unpacked(
                    each.source, each.remapped, is_kept=False, dtype=plain[0] if plain else DTYPES["float32"]
                )
            )
            if sign
            else each
            for each, sign in zip(sides, signs, strict=True)
        ]
    except RequestError as error:
        note = f"quantised tensors are compared as they are stored: {error.headline}"
        return [
            replace(each, source=replace(each.source, warnings=(*each.source.warnings, note)))
            for each in sides
        ]


def _are_stored_alike(first: Prepared, second: Prepared) -> bool:
    def form(side: Prepared) -> object:
        shapes = {key: tensor.shape for key, tensor in side.remapped.ranks[0].items()}
        return len(side.remapped.ranks), shapes

    settings = [_settings(each.source) for each in (first, second)]
    agree = None in settings or settings[0] == settings[1]
    return agree and len(first.remapped.ranks) == 1 and form(first) == form(second)


def _settings(source: Source) -> Config | None:
    try:
        return stated_settings(source)[0]
    except RequestError:
        return None


def _noted(side: Prepared) -> Prepared:
    schemes = " and ".join(side.quantisation.schemes) if side.quantisation else ""
    notes = [f"{side.source.url} is compared by value, dequantised from {schemes}"] if schemes else []
    return replace(side, source=replace(side.source, warnings=(*side.source.warnings, *notes)))
