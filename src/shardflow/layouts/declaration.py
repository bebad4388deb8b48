"""A layout that a user declares in a file: a table as a built-in layout has, or in short form only how
each key is split."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from shardflow.errors import RequestError
from shardflow.layouts.resolution import LayoutFile
from shardflow.layouts.written_keys import as_fields
from shardflow.models.built_in import every_short_name
from shardflow.models.configs import Config
from shardflow.models.table_files import Section
from shardflow.wording import Problem, either, field_faults, suggestion

SUFFIXES = (".yaml", ".yml", ".json")
STARTING_POINTS = ("hf", "vllm", "sglang", "meta", "torchtitan")


def not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


_Count = Annotated[int, Field(gt=0, lt=1 << 40), BeforeValidator(not_a_flag)]


class Rule(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    split: Annotated[int, BeforeValidator(not_a_flag)] | None
    """None for a copy."""
    parts: Annotated[_Count, Field(le=1024)] | None = None
    """Equal parts that lie in a row along the split, and are each split by themselves."""
    heads: Annotated[tuple[_Count, ...], Field(min_length=1)] | None = None
    """Or the heads of each part. All heads are equally wide, and none is cut."""
    repeat: bool = False
    """The heads of the parts after the first, or of the only part, may be fewer than the ranks."""
    pad: _Count | None = None
    """The true length, after which zeros make the split even."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        stated = [field for field in ("parts", "heads", "pad") if getattr(self, field) is not None]
        if len(stated) > 1:
            raise ValueError(f"{' and '.join(stated)} exclude each other")
        if self.repeat and self.heads is None:
            raise ValueError("repeat needs heads")
        if stated and self.split is None:
            raise ValueError(f"{stated[0]} needs a split")
        return self


class Declaration(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    """The file's."""
    tensors: dict[str, Rule] = {}
    """By glob, for keys that keep their names."""
    table: LayoutFile | None = None

    @property
    def rules(self) -> object:
        return self.tensors, self.table


def declared(document: object, url: str, config: Config | None) -> Declaration:
    """A count in the file may be the name of a field of the model's config."""
    headline = f"{url} does not declare a layout"
    if isinstance(document, dict) and "tensors" not in document and {"keys", "like"} & document.keys():
        return Declaration(name=url.rpartition("/")[2], table=_table(document, headline))
    if not isinstance(document, dict) or not isinstance(entries := document.get("tensors"), dict):
        raise RequestError(
            headline,
            ["expected `tensors:`, and below it a rule for each glob of keys; or `keys:`, for a table"],
        )
    problems: list[Problem] = [f"{field}: unknown field" for field in document if field != "tensors"]
    rules = {}
    for glob, entry in entries.items():
        try:
            rules[glob] = Rule.model_validate(_with_numbers(entry, config))
        except ValidationError as error:
            problems += [f"{glob}: {fault}" for fault in field_faults(error.errors(), Rule.model_fields)]
        except ValueError as error:
            problems.append(f"{glob}: {error}")
    if problems or not rules:
        raise RequestError(headline, problems or ["tensors: it has no rule"])
    return Declaration(name=url.rpartition("/")[2], tensors=rules)


def _table(document: dict[str, Any], headline: str) -> LayoutFile:
    """What depends on the model is checked when the table is laid over one."""
    try:
        table = LayoutFile.model_validate(document)
    except ValidationError as error:
        raise RequestError(headline, field_faults(error.errors(), LayoutFile.model_fields)) from None
    problems: list[Problem] = list(_unknown_tensors(table, every_short_name()))
    if table.like not in (None, *STARTING_POINTS):
        problems.append(f"like: expected {either(STARTING_POINTS)}, found {table.like!r}")
    if problems:
        raise RequestError(headline, problems)
    return table


def _unknown_tensors(section: Section, known: set[str]) -> Iterator[str]:
    for key, entry in section.keys.items():
        holds = [] if entry is None else as_fields(entry)["holds"] or [""]
        yield from (
            f"{key}: no family has a tensor called {name!r}{suggestion(name, known)}"
            for name in holds
            if name not in known
        )
    for case in section.cases:
        yield from _unknown_tensors(case, known)


def _with_numbers(entry: object, config: Config | None) -> dict[str, Any]:
    def number(value: object) -> object:
        if not isinstance(value, str) or not value.isidentifier():
            return value
        if config is None:
            raise ValueError(f"{value} is no number, and there is no config.json to look it up in")
        if type(config.get(value)) is not int:
            raise ValueError(f"the config has no whole number called {value}{suggestion(value, config)}")
        return config[value]

    if entry == "copy":
        return {"split": None}
    if not isinstance(entry, dict):
        raise ValueError(f"expected `copy`, or fields such as {{split: 0}}, found {entry!r}")
    if empty := [field for field, value in entry.items() if value is None]:
        raise ValueError(f"{empty[0]} has no value")
    fields = entry | {field: number(entry[field]) for field in ("parts", "pad") if field in entry}
    if (heads := entry.get("heads")) is not None:
        fields["heads"] = list(map(number, heads if isinstance(heads, list) else [heads]))
    return fields
