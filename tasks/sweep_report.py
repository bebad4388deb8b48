"""The report that a sweep leaves, as Markdown."""

from collections import Counter

from shardflow.schema.results import Outcome, Sweep, Swept
from shardflow.tasks.markdown import Report, code, table
from shardflow.wording import one_line

_OUTCOMES: dict[Outcome, str] = {
    "failed": "failed",
    "published": "published",
    "planned": "planned",
    "waiting": "waiting",
    "already-published": "already published",
    "older": "older than the latest",
    "passed-over": "passed over",
}


def _sweep_headline(result: Sweep) -> str:
    numbers = Counter(checkpoint.outcome for checkpoint in result.checkpoints)
    parts = [f"{numbers[outcome]:,} {words}" for outcome, words in _OUTCOMES.items() if numbers[outcome]]
    return ", ".join(parts) or "No checkpoints"


def sweep_report(result: Sweep) -> Report:
    def name(checkpoint: Swept) -> str:
        return code(checkpoint.source.removeprefix(result.source).lstrip("/") or ".")

    sections = {"": f"- **Source:** {code(result.source)}\n- **Destination:** {code(result.dest)}"}
    warned = [[name(c), code(one_line(warning, 600))] for c in result.checkpoints for warning in c.warnings]
    sections["Warnings"] = table(["Checkpoint", "Warning"], warned)
    for outcome, words in _OUTCOMES.items():
        rows = [
            [
                name(checkpoint),
                "" if checkpoint.step is None else f"{checkpoint.step:,}",
                code(one_line(checkpoint.detail, 600) or checkpoint.dest),
            ]
            for checkpoint in result.checkpoints
            if checkpoint.outcome == outcome
        ]
        last = "Why" if outcome in ("failed", "waiting", "passed-over") else "Release"
        sections[words.capitalize()] = table(["Checkpoint", "Step", last], rows)
    return Report(_sweep_headline(result), sections)
