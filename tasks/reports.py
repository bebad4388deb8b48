"""The report that each run leaves, as Markdown."""

from collections import defaultdict
from collections.abc import Iterable

from shardflow.errors import ShardflowError
from shardflow.mapping.keymap import Arrangement
from shardflow.schema.manifest import KeyRecord
from shardflow.schema.results import Audit, Comparison, Conversion
from shardflow.schema.summaries import (
    comparison_headline,
    findings_text,
    mismatch_text,
    release_form,
    source_form,
)
from shardflow.storage.publication import Publication
from shardflow.tasks.markdown import Report, block, code, table
from shardflow.tasks.split_picture import split_picture
from shardflow.wording import collapse, count, size_text


def _facts(facts: dict[str, str]) -> str:
    return "\n".join(f"- **{name}:** {text}" for name, text in facts.items() if text)


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {code(line)}" for line in lines)


def _column(header: str, lines: Iterable[str]) -> str:
    return table([header], [[code(line)] for line in lines])


def _times(seconds: dict[str, float]) -> str:
    return table([*seconds], [[f"{time:.2f} s" for time in seconds.values()]]) if seconds else ""


def _names(keys: Iterable[str]) -> list[str]:
    return collapse((key, "") for key in keys)


def _keys(records: Iterable[KeyRecord]) -> str:
    """What was left out comes first. Keys that differ only in their layer share a row."""
    groups: dict[tuple[bool, str, str], list[KeyRecord]] = defaultdict(list)
    for record in records:
        pattern = ".".join("" if part.isdigit() else part for part in record.source.split("."))
        groups[bool(record.to), pattern, record.rule].append(record)
    rows = []
    for (kept, _, rule), group in sorted(groups.items(), key=lambda item: item[0][0]):
        before, after = _names(r.source for r in group), _names(key for r in group for key in r.to)
        target = "the same" if after == before else _some(after)
        rows.append([_some(before), target if kept else "left out", rule if kept else code(rule)])
    return table(["In the source", "In the release", "What was done"], rows)


def _some(names: list[str]) -> str:
    return ", ".join(map(code, names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _conversion_headline(result: Conversion) -> str:
    verb = {
        "published": "Published",
        "already-published": "Already published:",
        "planned": "Dry run: would publish",
    }
    return f"{verb[result.status]} {release_form(result)}"


def _claims(result: Conversion) -> str:
    """What "verified" means. Each claim has evidence of its own, and none implies another."""
    earlier = "" if result.status == "published" else " (when it was published)"
    unknown = "not checked: nothing was written" if result.status == "planned" else "not recorded"
    config, values, store = result.config_check, result.verification, result.store_check
    claims = {
        "The source is the model that its config describes": config and code(str(config)),
        "Every output value follows from the source": values and findings_text(values) + earlier,
        "The store holds what was verified": store and code(store.detail) + earlier,
    }
    return table(["Claim", "Finding"], [[claim, finding or unknown] for claim, finding in claims.items()])


def conversion_report(result: Conversion, arrangement: Arrangement) -> Report:
    facts = {
        "Source": f"{code(result.source.url)} ({source_form(result.source)})",
        "Averaged with": ", ".join(code(each.url) for each in result.inputs if each.role == "averaged"),
        "Adapters": ", ".join(code(each.url) for each in result.inputs if each.role == "adapter"),
        "Release": code(result.dest),
        "Model": code(result.model.describe()) if result.model else "",
        "Device": result.device or "",
    }
    shards = result.mesh.dp_shard * result.mesh.cp
    note = "Shapes are whole tensors'." if result.format == "dcp" else "Shapes are one rank's."
    note += f" FSDP cuts each share that is drawn into {shards} more, by rows." if shards > 1 else ""
    files = [
        [code(file.name), file.role, f"{file.size:,}", code(file.checksum) if file.checksum else ""]
        for file in result.files
    ]
    errors = result.verification.quantisation_error if result.verification else {}
    sections = {
        "": _facts(facts),
        "What was checked": _claims(result),
        "Warnings": _bullets(result.warnings),
        "Tensors on the ranks": f"{note}\n\n{block(split_picture(arrangement, result.tp))}",
        "Files": table(["Name", "Role", "Bytes", "Checksum"], files),
        "Not cast": _column("Key", collapse(result.spared.items())),
        "Quantisation error": _column(
            "Worst first", (f"{error:.2%}  {key}" for key, error in errors.items())
        ),
        "Keys": _keys(result.key_map),
        "Stage times": _times(result.seconds),
        "Loading it": _bullets(result.usage.splitlines()),
    }
    return Report(_conversion_headline(result), sections)


def failure_report(error: ShardflowError, seconds: dict[str, float]) -> Report:
    """In lines of code that wrap. A block would be cut off at the window's edge."""
    lines = [
        f"- {code(line.strip())}" if line.startswith(" ") else code(line) for line in str(error).splitlines()
    ]
    return Report("Failed", {"": "\n\n".join(lines), "Stages that finished": _times(seconds)})


def cancellation_report(publication: Publication | None, seconds: dict[str, float]) -> Report:
    discarded = publication.discarded if publication else ()
    sections = {
        "": "\n".join(f"- {line}" for line in _aftermath(publication)),
        "Cleaned up": _column("Removed from staging, as far as it was written", discarded),
        "Stages that finished": _times(seconds),
    }
    return Report("Cancelled", sections)


def _aftermath(publication: Publication | None) -> list[str]:
    if publication is None:
        return ["Nothing had been written, so there was nothing to clean up."]
    lines = []
    if publication.placed and not publication.discarded:
        lines.append(
            "A verified release was being given its final names. That was finished, so it is published."
        )
    elif not publication.has_journal:
        lines.append("Nothing was published.")
    if publication.has_journal:
        lines.append(
            "The clean-up did not finish. The next run to this destination finishes or clears what is left."
        )
    if publication.has_lease:
        return [*lines, "The destination's lease could not be given up. The next run takes it over."]
    return [*lines, "The destination's lease was given up."]


def comparison_report(result: Comparison) -> Report:
    facts = {
        "A": f"{code(result.a.url)} ({source_form(result.a)})",
        "B": f"{code(result.b.url)} ({source_form(result.b)})",
        "Compared": f"{count(result.tensors, 'tensor')} ({size_text(result.bytes)}) and "
        f"{count(result.values, 'plain value')}, in {result.seconds:.1f} s",
    }
    differences = [[code(m.key), code(mismatch_text(m))] for m in result.mismatches]
    sections = {
        "": _facts(facts),
        "Warnings": _bullets(result.warnings),
        "Differences, worst first": table(["Key", "Difference"], differences),
        "Only in A": _column("Key", _names(result.only_in_a)),
        "Only in B": _column("Key", _names(result.only_in_b)),
        "Not compared": _column("Entry", collapse((k.source, k.rule) for k in result.not_compared)),
    }
    return Report(comparison_headline(result), sections)


def _audit_headline(result: Audit) -> str:
    judged = [release for release in result.releases if not release.in_flux]
    if damaged := sum(bool(release.problems) for release in judged):
        return f"{damaged:,} of {count(len(judged), 'release')} failed the audit"
    intact = f"{count(len(judged), 'release')} intact, {size_text(sum(release.bytes for release in judged))}"
    return intact + (
        f"; no manifest in {count(len(result.unlisted), 'folder')} of weights" if result.unlisted else ""
    )


def audit_report(result: Audit) -> Report:
    def name(manifest: str) -> str:
        return code(manifest.removeprefix(result.prefix).lstrip("/"))

    faults = [[name(r.manifest), code(problem)] for r in result.releases for problem in r.problems]
    intact = [
        [name(r.manifest), f"{r.files:,}", size_text(r.bytes)]
        for r in result.releases
        if not r.problems and not r.in_flux
    ]
    in_flux = [f"- {name(r.manifest)}" for r in result.releases if r.in_flux]
    unlisted = [[name(url)] for url in result.unlisted]
    sections = {
        "": _facts({"Prefix": code(result.prefix)}),
        "Faults": table(["Release", "Fault"], faults),
        "Being replaced, so not judged": "\n".join(in_flux),
        "Weights without a manifest, so not checked": table(["Folder"], unlisted),
        "Intact": table(["Release", "Files", "Size"], intact),
    }
    return Report(_audit_headline(result), sections)
