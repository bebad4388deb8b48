"""The validated request of a sweep."""

import re
from dataclasses import dataclass

from shardflow.errors import RequestError
from shardflow.schema.recipe import Recipe

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class SweepRequest:
    recipe: Recipe
    """Its source and dest are the roots; the rest holds for every checkpoint."""
    glob: str | None
    latest: int | None
    min_age: float
    keep: int | None = None


def parse_seconds(text: object) -> float | None:
    """Of 90, 90s, 10m, 2h or 1d."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd]?)", str(text))
    return float(match[1]) * _UNITS[match[2]] if match else None


def sweep_request(
    recipe: Recipe, glob: object, latest: object, min_age: object, keep: object = None
) -> SweepRequest:
    seconds, problems = parse_seconds(min_age), [] if recipe.dest else ["dest: required"]
    if seconds is None:
        problems.append(f"min_age: expected seconds, or a time such as 10m, found {min_age!r}")
    for name, number in (("latest", latest), ("keep", keep)):
        if number is not None and not re.fullmatch(r"[1-9][0-9]{0,8}", str(number)):
            problems.append(f"{name}: expected a number from 1 up, found {number!r}. Leave it empty for all")
    if glob is not None and not isinstance(glob, str):
        problems.append(f"glob: expected one pattern, found {glob!r}")
    if problems or seconds is None:
        raise RequestError("the request is not valid", problems)
    return SweepRequest(recipe, str(glob) if glob else None, _number(latest), seconds, _number(keep))


def _number(given: object) -> int | None:
    return None if given is None else int(str(given))
