"""The report that a sweep leaves, as Markdown."""

from collections import Counter

from shardflow.schema.results import Outcome, PruneOutcome, Sweep, Swept
from shardflow.tasks.markdown import Report, code, table
from shardflow.wording import count, one_line, size_text

_OUTCOMES: dict[Outcome, str] = {
    "failed": "failed",
    "published": "published",
    "planned": "planned",
    "waiting": "waiting",
    "already-published": "already published",
    "older": "older than the latest",
    "passed-over": "passed over",
}
_PRUNE_OUTCOMES: dict[PruneOutcome, str] = {
    "failed": "failed to prune",
    "left": "not safe to prune",
    "pruned": "pruned",
    "planned": "to be pruned",
}
_UNEVENTFUL = ("already-published", "older")
_UNEVENTFUL_ROWS = 20


def sweep_report(result: Sweep) -> Report:
    """Every table is cut short, so the report does not grow with the number of steps."""
    warned = [[_name(result, c), _text(warning)] for c in result.checkpoints for warning in c.warnings]
    sections = {
        "": f"- **Source:** {code(result.source)}\n- **Destination:** {code(result.dest)}",
        "Warnings of the sweep": table(["Warning"], [[_text(warning)] for warning in result.warnings]),
        "Warnings": table(["Checkpoint", "Warning"], warned),
    }
    sections |= {words.capitalize(): _releases(result, each) for each, words in _PRUNE_OUTCOMES.items()}
    sections |= {words.capitalize(): _checkpoints(result, each) for each, words in _OUTCOMES.items()}
    return Report(_sweep_headline(result), sections)


def _sweep_headline(result: Sweep) -> str:
    numbers = Counter(checkpoint.outcome for checkpoint in result.checkpoints)
    parts = [f"{numbers[outcome]:,} {words}" for outcome, words in _OUTCOMES.items() if numbers[outcome]]
    pruned = Counter(release.outcome for release in result.pruned)
    remarks = [
        f"{count(pruned[outcome], 'release')} {words}"
        for outcome, words in _PRUNE_OUTCOMES.items()
        if pruned[outcome]
    ]
    remarks += [count(len(result.warnings), "warning")] if result.warnings else []
    return "; ".join([", ".join(parts) or "No checkpoints", *remarks])


def _checkpoints(result: Sweep, outcome: Outcome) -> str:
    found = [checkpoint for checkpoint in result.checkpoints if checkpoint.outcome == outcome]
    shown = found[:_UNEVENTFUL_ROWS] if outcome in _UNEVENTFUL else found
    rows = [[_name(result, c), _step(c.step), _text(c.detail or c.dest)] for c in shown]
    last = "Why" if outcome in ("failed", "waiting", "passed-over") else "Release"
    if outcome == "older":  # it may have no release
        header, rows = ["Checkpoint", "Step"], [row[:2] for row in rows]
    else:
        header = ["Checkpoint", "Step", last]
    return table(header, rows) + (f"\n\nAnd {len(found) - len(shown):,} more." if found != shown else "")


def _releases(result: Sweep, outcome: PruneOutcome) -> str:
    rows = [
        [
            code(release.manifest.removeprefix(result.dest).lstrip("/") or "."),
            _step(release.step),
            size_text(release.bytes) if release.bytes else "",
            _text(release.detail) if release.detail else "",
        ]
        for release in result.pruned
        if release.outcome == outcome
    ]
    return table(["Release", "Step", "Size", "Remark"], rows)


def _name(result: Sweep, checkpoint: Swept) -> str:
    return code(checkpoint.source.removeprefix(result.source).lstrip("/") or ".")


def _step(step: int | None) -> str:
    return "" if step is None else f"{step:,}"


def _text(message: str) -> str:
    return code(one_line(message, 600))
