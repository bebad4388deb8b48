"""Where the default remap gives way to rules that a user wrote for the names as they are."""

import functools

from shardflow.index.key_names import YIELDING
from shardflow.schema.recipe import Recipe
from shardflow.schema.values import parse_rename
from shardflow.source.fetched import Source


def named_by_rules(source: Source, recipe: Recipe) -> frozenset[str]:
    """The yielding segments that a rule spells out, or that --rename takes off."""
    rules = [recipe.select or "", *recipe.drop, *recipe.rename, *recipe.split, *recipe.replicate]
    rules += recipe.keep_dtype
    for layout in (source.stated_source, source.stated_target):
        rules += layout.declaration.tensors if layout and layout.declaration else ()
    named = {segment for segment in YIELDING if any(segment in rule for rule in rules)}
    renames = list(map(parse_rename, recipe.rename))
    for key in map(".".join, source.ranks[0] if renames else ()):
        if present := YIELDING.intersection(key.split(".")):
            renamed = functools.reduce(lambda name, rule: rule[0].sub(rule[1], name), renames, key)
            named |= present.difference(renamed.split("."))
    return frozenset(named)
