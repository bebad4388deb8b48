"""Results as short plain text, for a terminal or a log."""

from collections.abc import Iterable, Sequence

from shardflow.schema.manifest import FileRecord, Findings, KeyRecord, SourceRecord
from shardflow.schema.results import (
    Comparison,
    Conversion,
    Inspection,
    Mismatch,
    Streaming,
    TokenizerRecord,
    Verification,
)
from shardflow.wording import collapse, count, either, mebibytes, printable, size_text, some

_LISTED = 8
_WORST = 16
_RULES = 60


def _block(headline: str | None, sections: dict[str, list[str]], footer: str = "") -> str:
    lines = [] if headline is None else [headline]
    for label, entries in sections.items():
        lines += [f"  {label if number == 0 else '':<10}{entry}" for number, entry in enumerate(entries)]
    return "\n".join(map(printable, lines + footer.splitlines()))


def _at_most(lines: list[str], most: int) -> list[str]:
    if len(lines) <= most + 1:
        return lines
    return [*lines[:most], f"and {len(lines) - most} more (--json has them all)"]


def _rules(keys: Iterable[KeyRecord], most: int) -> list[str]:
    return _at_most(collapse((key.source, key.rule) for key in keys), most)


def release_form(result: Conversion) -> str:
    degrees = " * ".join(f"{axis} {degree}" for axis, degree in result.mesh if degree > 1 and axis != "ep")
    has_mesh = degrees and (result.format == "dcp" or result.mesh.pp > 1)
    ranks = degrees if has_mesh else count(result.tp, "rank")
    ranks += f" with ep {result.mesh.ep}" if result.mesh.ep > 1 else ""
    return f"{result.layout}, {result.format}, {ranks}, {size_text(sum(file.size for file in result.files))}"


def source_form(source: SourceRecord) -> str:
    files = len(source.files)
    spread = count(files, "file") if files > source.tp else count(source.tp, "rank")
    if source.pp > 1 or source.ep > 1 or 1 < source.tp < files:
        outer = "".join(
            f"{axis} {size} * " for axis, size in (("pp", source.pp), ("ep", source.ep)) if size > 1
        )
        spread = outer + f"tp {source.tp} in {spread}"
    return f"{source.layout}, {source.format}, {spread}, {size_text(sum(file.size for file in source.files))}"


def _files(files: Sequence[FileRecord], every: bool = False) -> list[str]:
    large = [file for file in files if file.role != "sidecar"]
    width = max((len(file.name) for file in large), default=0)
    lines = [
        f"{f.name:<{width}}  {size_text(f.size):>8}" + ("" if f.role == "weights" else f"  ({f.role})")
        for f in large
    ]
    sidecars = [file.name for file in files if file.role == "sidecar"]
    names = ", ".join(sidecars) if every else some(sidecars, 3)
    listed = [f"{count(len(sidecars), 'sidecar')}: {names}"] if sidecars else []
    return _at_most(lines, _LISTED) + listed


def findings_text(findings: Findings) -> str:
    odd = sum(findings.non_finite.values())
    finite = count(odd, "non-finite value") if odd else "all finite"
    amount = f"{count(findings.tensors, 'tensor')}, {size_text(findings.bytes)}"
    changes = [*findings.formulas, *([f"cast to {findings.cast}"] if findings.cast else [])]
    changes += ["with its differing copies averaged"] if findings.averaged else []
    equal = f"equal to the source {' and '.join(changes)}" if changes else "byte for byte against the source"
    rounding = ", up to float64's rounding in the matrix products" if findings.has_products else ""
    return f"{amount}, {equal}{rounding}; {finite}"


def error_lines(findings: Findings | None) -> list[str]:
    errors = findings.quantisation_error if findings else {}
    return _at_most([f"{error:.2%}  {key}" for key, error in errors.items()], 4)


def _passes(streaming: Streaming) -> list[str]:
    line = f"{streaming.passes} over the source"
    if streaming.one_pass_memory is None or streaming.part_size is None:
        return [line]
    return [
        f"{line}; a single pass needs --memory {mebibytes(streaming.one_pass_memory)}",
        f"up to {count(streaming.parts or 1, 'part')} of {mebibytes(streaming.part_size)} a file",
    ]


def describe_conversion(result: Conversion) -> str:
    form = release_form(result)
    headline = {
        "published": f"Published {result.dest} ({form})",
        "already-published": f"Already published at {result.dest} ({form}); nothing was rewritten",
        "planned": f"Dry run: would publish {result.dest} ({form})",
    }[result.status]
    sections = {
        "source": [f"{result.source.url} ({source_form(result.source)})"],
        "averaged": [each.url for each in result.inputs if each.role == "averaged"],
        "adapter": [each.url for each in result.inputs if each.role == "adapter"],
        "model": [result.model.describe()] if result.model else [],
        "config": [str(result.config_check)] if result.config_check else [],
        "files": _files(result.files),
        "not cast": _at_most(collapse(result.spared.items()), _LISTED),
    }
    if result.status == "planned":
        sections["files"] = _files(result.files, every=True)
        sections |= {"passes": _passes(result.streaming), "rules": _rules(result.key_map, _RULES)}
        return _block(headline, sections)
    sections["remapped"] = [f"{count(number, 'key')}: {step}" for step, number in result.remapped.items()]
    sections["left out"] = _rules((key for key in result.key_map if not key.to), 4)
    if result.verification:
        earlier = "" if result.status == "published" else " (when it was published)"
        sections["verified"] = [findings_text(result.verification) + earlier]
    sections["fp8 error"] = error_lines(result.verification)
    sections["stored"] = [result.store_check.detail] if result.store_check else []
    sections["manifest"] = [result.manifest]
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in result.seconds.items())
    detail = f" on {result.device} ({stages})" if result.device else ""
    sections["time"] = [f"{sum(result.seconds.values()):.1f} s{detail}"]
    return _block(headline, sections, result.usage)


def _tokenizer(record: TokenizerRecord) -> dict[str, list[str]]:
    in_time = f"{record.temporal_compression}x in time, " if record.temporal_compression else ""
    frames, clip = record.statistics_frames, "x".join(map(str, record.clip))
    return {
        "kind": [f"{record.model}: {record.kind}"],
        "shrinks": [f"{in_time}{record.spatial_compression}x in height and width"],
        "channels": [str(record.channels) + (f", for {record.codes:,} codes" if record.codes else "")],
        "mean, std": [f"for chunks of up to {frames} frames"] if frames else [],
        "indices" if record.codes else "latent": [f"{list(record.latent_shape)} for {clip}"],
    }


def describe_inspection(result: Inspection) -> str:
    if result.source.layout == "tokenizer":
        files = [f"{file.name} ({size_text(file.size)})" for file in result.source.files]
        facts = _tokenizer(result.tokenizer) if result.tokenizer else {}
        listed = {"files": _at_most(files, _LISTED), "problems": list(result.problems)}
        return _block(f"{result.source.url} ({source_form(result.source)})", facts | listed)
    tensors = []
    for tensor in result.tensors:
        split = "" if tensor.split is None else f", splits on dim {tensor.split}"
        tensors.append((tensor.key, f"{tensor.dtype} {list(tensor.shape)}{split}"))
    each = " (shapes are one rank's)" if result.source.tp > 1 else ""
    sections = {
        "model": [result.model.describe()] if result.model else [],
        "config": [str(result.config_check)] if result.config_check else [],
        "quantised": list(result.schemes),
        "files": [some(file.name for file in result.source.files)],
        "sidecars": [", ".join(result.sidecars)] if result.sidecars else [],
        "tp sizes": [either(result.legal_tp)] if result.legal_tp else [],
        "layouts": [f"{name} at tp {either(sizes)}" for name, sizes in result.layouts.items()],
        "tensors": [
            f"{len(tensors):,}, with {count(result.parameters, 'parameter')}{each}",
            *_at_most(collapse(tensors), _RULES),
        ],
        "left out": _rules(result.left_out, _LISTED),
        "problems": _at_most(list(result.problems), _RULES),
    }
    return _block(f"{result.source.url} ({source_form(result.source)})", sections)


def describe_verification(result: Verification) -> str:
    total = size_text(sum(file.size for file in result.files))
    sections = {
        "checksums": [f"{count(len(result.files), 'file')}, {total}"],
        "compared": [findings_text(result.comparison)] if result.comparison else [],
        "source": [result.against] if result.against else [],
    }
    return _block(f"Verified {some(result.manifests)}", sections)


def mismatch_text(mismatch: Mismatch) -> str:
    facts = [mismatch.note] if mismatch.note else []
    if mismatch.shapes:
        facts.append(f"shape {list(mismatch.shapes[0])} in A, {list(mismatch.shapes[1])} in B")
    if mismatch.dtypes:
        facts.append(f"{mismatch.dtypes[0]} in A, {mismatch.dtypes[1]} in B")
    if gap := mismatch.values:
        figures = [f"{gap.count:,} of {count(gap.of, 'value')}"]
        figures += [f"{gap.non_finite:,} with NaN or infinity"] if gap.non_finite else []
        if gap.largest is not None and gap.count > gap.non_finite:
            figures.append(f"by up to {gap.largest:.4g}")
            figures += [] if gap.relative_l2 is None else [f"relative L2 {gap.relative_l2:.3g}"]
        facts.append(", ".join([*figures, f"first at {list(gap.first)}"]))
    return "; ".join(facts)


def comparison_headline(result: Comparison) -> str:
    within = (
        "byte for byte" if result.atol is None else f"within atol {result.atol:g} and rtol {result.rtol:g}"
    )
    if result.equal:
        return f"The checkpoints are equal, {within}"
    numbers = {"in both": result.mismatches, "only in A": result.only_in_a, "only in B": result.only_in_b}
    return "The checkpoints differ: " + ", ".join(
        f"{count(len(keys), 'key')} {where}" for where, keys in numbers.items() if keys
    )


def describe_comparison(result: Comparison) -> str:
    return f"{comparison_headline(result)}\n{comparison_details(result)}"


def comparison_details(result: Comparison) -> str:
    plain = f" and {count(result.values, 'plain value')}" if result.values else ""
    sections = {
        "A": [f"{result.a.url} ({source_form(result.a)})"],
        "B": [f"{result.b.url} ({source_form(result.b)})"],
        "compared": [f"{count(result.tensors, 'tensor')} ({size_text(result.bytes)}){plain}"],
        "differ": _at_most(collapse((m.key, mismatch_text(m)) for m in result.mismatches), _WORST),
        "only in A": _at_most(collapse((key, "") for key in result.only_in_a), _LISTED),
        "only in B": _at_most(collapse((key, "") for key in result.only_in_b), _LISTED),
        "skipped": _rules(result.not_compared, _LISTED),
    }
    return _block(None, sections)
