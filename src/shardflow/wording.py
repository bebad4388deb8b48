"""Short, safe text for lists of keys, numbers and sizes."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

Problem = str | tuple[str, str]
"""A sentence, or a key and what is to be said of it."""

_LAYER = re.compile(r"(?<![^.])(?:0|[1-9][0-9]{0,8})(?=\.)")
_EXPERT = re.compile(r"(?<=experts\.)(?:0|[1-9][0-9]{0,8})(?=\.)")


def collapse(problems: Iterable[Problem]) -> list[str]:
    """One line for keys that differ only in their layer or expert, in order of first appearance."""
    by_expert = _grouped(_grouped(problems, _LAYER), _EXPERT)
    return [each if isinstance(each, str) else ": ".join(filter(None, each)) for each in by_expert]


def _grouped(problems: Iterable[Problem], number: re.Pattern[str]) -> list[Problem]:
    """Keys that have the same text, and differ only in their first such number, become one."""
    groups: dict[str | tuple[str, str | None, str], list[int]] = {}
    for problem in problems:
        if isinstance(problem, str):
            groups.setdefault(problem, [])
        elif match := number.search(key := problem[0]):
            groups.setdefault((key[: match.start()], key[match.end() :], problem[1]), []).append(
                int(match[0])
            )
        else:
            groups.setdefault((key, None, problem[1]), [])
    grouped: list[Problem] = []
    for group, numbers in groups.items():
        ranges = f"{{{number_ranges(numbers)}}}" if len(set(numbers)) > 1 else number_ranges(numbers)
        grouped.append(group if isinstance(group, str) else (group[0] + ranges + (group[1] or ""), group[2]))
    return grouped


def number_ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def either(choices: Iterable[object]) -> str:
    *rest, last = map(str, choices)
    return f"{', '.join(rest)} or {last}" if rest else last


def some(names: Iterable[str], most: int = 4) -> str:
    lines = collapse((name, "") for name in names)
    return ", ".join(lines[:most]) + (f" and {len(lines) - most} more" if len(lines) > most else "")


def is_text(name: str) -> bool:
    """Whether UTF-8 can hold it."""
    return name.isascii() or name.encode(errors="replace").decode() == name


def one_line(message: str, most: int) -> str:
    text = "; ".join(line.strip() for line in message.splitlines())
    return text if len(text) <= most else f"{text[: most - 1]}…"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


def mebibytes(size: int) -> str:
    """As --memory takes it, rounded up."""
    return f"{-(-size // (1 << 20))}MiB"


def time_text(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def suggestion(word: str, known: Iterable[str], likeness: float = 0.6, asking: str = "did you mean") -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=likeness)
    return f" ({asking} {close[0]}?)" if close else ""


def printable(text: str) -> str:
    """Users' text with control characters spelled out, so that it cannot drive a terminal or fake a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def field_faults(faults: Iterable[Any], known: Iterable[str]) -> list[str]:
    """pydantic's errors, in the words of the file that was read."""
    sentences = []
    for fault in faults:
        field = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            sentences.append(f"unknown field {field}{suggestion(field, known)}")
        else:
            message = fault["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
            sentences.append(f"{field}: {message}" if field else message)
    return sentences
