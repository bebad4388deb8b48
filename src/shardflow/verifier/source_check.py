"""Whether a source agrees with itself: its copies are equal, its padding is zero, its constants are right."""

from collections.abc import Collection, Sequence

from shardflow.errors import RequestError
from shardflow.index.tensors import locate_all
from shardflow.mapping.keymap import KeyMap
from shardflow.runtime.workspace import Backend
from shardflow.verifier.agreement import disagreements
from shardflow.verifier.checkpoint import Checkpoint
from shardflow.verifier.copies import check_chunk_copies, check_replicas_and_padding
from shardflow.verifier.ledger import Ledger
from shardflow.verifier.tally import Tally
from shardflow.verifier.values import is_plain_float

_Faults = list[tuple[str, str]]
"""Keys, each with what is wrong with it."""

_REPLICA_ADVICE = (
    "Copies must be equal. --replicas first takes rank 0's, and --replicas mean averages floats."
)
_CHUNK_ADVICE = "What is not sharded must be equal on all ranks. --replicas first takes the first rank's."
_EXPERT_RANK_ADVICE = (
    "Expert-parallel ranks should agree on all but their experts. --replicas first takes rank 0's."
)
_TIE_ADVICE = (
    "Loaders disagree on which of a tied pair to believe. To keep both, give --model a config with "
    "tie_word_embeddings false; to keep one, --drop the other."
)
_PADDING_ADVICE = (
    "Merging would lose those rows. To keep them, give --model a config whose vocab_size covers them."
)
_CONSTANT_ADVICE = "No layout has a place for such values. To lose them, --drop those keys."


def check_source(url: str, keymap: KeyMap, memory: int, backend: Backend) -> None:
    """For those who only read it."""
    source = Checkpoint(keymap.source, keymap.ranks)
    refuse_faulty_source(url, keymap, _check_all_copies(source, memory, backend), source.wrong_constants())
    check_inputs(url, keymap, checkpoints_of(keymap), None, memory, backend)


def checkpoints_of(keymap: KeyMap) -> list[Checkpoint]:
    """As formulas number them."""
    others = (Checkpoint(each.arrangement, each.ranks) for each in keymap.computation.operands)
    return [Checkpoint(keymap.source, keymap.ranks), *others]


def check_inputs(
    url: str,
    keymap: KeyMap,
    operands: Sequence[Checkpoint],
    ledger: Ledger | None,
    memory: int,
    backend: Backend,
) -> set[str]:
    """Each checkpoint to average must agree with itself, and with the source where it is not averaged.

    Returns the keys whose copies differ, where the request allows that."""
    differing = set()
    for operand, checkpoint in zip(keymap.computation.operands, operands[1:], strict=True):
        locate_all(checkpoint.ranks[0].values())
        if not operand.is_adapter:
            own = KeyMap(operand.ranks, operand.arrangement, operand.arrangement, keymap.replicas)
            tally = _check_all_copies(checkpoint, memory, backend, ledger)
            refuse_faulty_source(operand.url, own, tally, checkpoint.wrong_constants())
            differing |= differing_copies(own, tally)
    if problems := disagreements(keymap, operands, memory, backend):
        advice = "Only floats are averaged, and all else must be equal. To leave it out, use --drop."
        raise RequestError(f"cannot average {url} with the other checkpoints", problems, advice)
    return differing


def differing_copies(keymap: KeyMap, tally: Tally) -> set[str]:
    differing = {key for key, _ in [*tally.unequal_replicas, *tally.unequal_chunks]}
    return differing | {original for _, original in unequal_expert_ranks(keymap, tally)}


def source_faults(source: Checkpoint, memory: int, backend: Backend) -> _Faults:
    """All of them, whatever --replicas would accept."""
    tally = _check_all_copies(source, memory, backend)
    return [
        *_unequal_replicas(tally),
        *_unequal_tied(tally),
        *_unequal_chunks(tally),
        *_nonzero_padding(tally),
        *source.wrong_constants(),
    ]


def refuse_faulty_source(url: str, keymap: KeyMap, tally: Tally, wrong_constants: _Faults) -> None:
    """Raises RequestError for the faults that the request has not said how to resolve."""
    resolved = _keys_whose_replicas_may_differ(keymap)
    copies = unequal_expert_ranks(keymap, tally)
    by_advice = {
        _REPLICA_ADVICE: [(key, fault) for key, fault in _unequal_replicas(tally) if key not in resolved],
        _CHUNK_ADVICE: [] if keymap.replicas == "first" else _unequal_chunks(tally),
        _TIE_ADVICE: _unequal_tied(tally, set(tally.unequal_tied) - copies),
        _EXPERT_RANK_ADVICE: [] if keymap.replicas == "first" else _unequal_tied(tally, copies),
        _PADDING_ADVICE: _nonzero_padding(tally),
        _CONSTANT_ADVICE: wrong_constants,
    }
    if problems := [problem for faults in by_advice.values() for problem in faults]:
        advice = "\n".join(text for text, faults in by_advice.items() if faults)
        action = "merge the ranks of" if len(keymap.ranks) > 1 or tally.unequal_chunks else "convert"
        raise RequestError(f"cannot {action} {url}", problems, advice)


def unequal_expert_ranks(keymap: KeyMap, tally: Tally) -> set[tuple[str, str]]:
    """Among the pairs of keys that should be equal and are not, the copies on expert-parallel ranks."""
    if not (tally.unequal_tied and keymap.source.layout.table.ep_adds_ranks):
        return set()
    is_tied = {row.key: row.tied for row in keymap.source.rows}
    return {(key, other) for key, other in tally.unequal_tied if is_tied[key] == is_tied[other]}


def _check_all_copies(
    source: Checkpoint, memory: int, backend: Backend, ledger: Ledger | None = None
) -> Tally:
    tally = Tally()
    check_replicas_and_padding(source, ledger, tally, memory, backend)
    check_chunk_copies(source.ranks[0], tally, memory, backend, lambda: None)
    return tally


def _keys_whose_replicas_may_differ(keymap: KeyMap) -> set[str]:
    rows, tensors = keymap.source.rows, keymap.ranks[0]
    if keymap.replicas == "first":
        return {row.key for row in rows}
    if keymap.replicas == "mean":
        return {row.key for row in rows if row.split is None and is_plain_float(tensors[row.key].dtype)}
    return set()


def _unequal_replicas(tally: Tally) -> _Faults:
    return [
        (key, f"rank {rank} differs from rank {original} in {difference}")
        for (key, (rank, original)), difference in sorted(tally.unequal_replicas.items())
    ]


def _unequal_chunks(tally: Tally) -> _Faults:
    return [
        (key, f"{file} differs from {original} in {difference}")
        for (key, (file, original)), difference in sorted(tally.unequal_chunks.items())
    ]


def _unequal_tied(tally: Tally, pairs: Collection[tuple[str, str]] | None = None) -> _Faults:
    return [
        (key, f"should be the same table as {other}, but differs in {difference}")
        for (key, other), difference in sorted(tally.unequal_tied.items())
        if pairs is None or (key, other) in pairs
    ]


def _nonzero_padding(tally: Tally) -> _Faults:
    return [
        (key, f"the padding on rank {rank} is not zero in {difference}")
        for (key, rank), difference in sorted(tally.nonzero_source_padding.items())
    ]
