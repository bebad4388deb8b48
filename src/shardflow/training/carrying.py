"""Adding the training state to a key map, for whichever trainer the output is."""

from collections.abc import Callable
from dataclasses import replace

from shardflow.errors import RequestError
from shardflow.formats import DCP, DEEPSPEED, Format
from shardflow.layouts.hf import HF
from shardflow.layouts.layout import Layout
from shardflow.layouts.megatron import MEGATRON
from shardflow.layouts.plain import PLAIN
from shardflow.layouts.torchtitan import TORCHTITAN
from shardflow.layouts.transformers import TRANSFORMERS
from shardflow.mapping.binding import MappedSource
from shardflow.mapping.keymap import Arrangement
from shardflow.mapping.model_keys import transformers_rows
from shardflow.schema.recipe import Recipe
from shardflow.source.fetched import Source
from shardflow.source.megatron_state import SAVE_AGAIN
from shardflow.training.from_megatron import read_megatrons
from shardflow.training.positions import with_names
from shardflow.training.resumption import Resumption, Transfer
from shardflow.training.saved_state import SavedState, read_state
from shardflow.training.settings import assumed_peaks, has_torch_scheduler, is_deepspeeds
from shardflow.training.slots import Slots, rows_by_name
from shardflow.training.to_dcp import for_get_state_dict, for_torchtitan, fused_attention
from shardflow.training.to_deepspeed import for_deepspeed
from shardflow.training.to_megatron import for_megatron
from shardflow.training.to_trainer import for_trainer
from shardflow.wording import Problem, some

_NO_OPTIMIZER = "If DeepSpeed saved it in a folder beside the weights, name that folder."
_NOT_ITS_OWN = "{} is taken only for the folder's whole model, saved as model.* or pytorch_model.*."
_NO_MODEL = "Its optimizer is carried only with its table. Give the config.json with --model."
_NO_PEAK = (
    "the source tells only its current learning rate ({}), and not the schedule's peak. Where the target "
    "needs a peak, that rate stands in for it, so set the real one"
)
_Target = Callable[[Transfer], Resumption]
_TARGETS = (
    "It goes to one rank of hf, for Trainer; to --format dcp, for get_state_dict; to --layout torchtitan or "
    "megatron, as dcp; and to --format deepspeed."
)


def with_training_state(
    source: Source,
    mapped: MappedSource,
    after: Arrangement,
    container: Format,
    recipe: Recipe,
    problems: list[Problem],
) -> tuple[MappedSource, Arrangement, Resumption]:
    assert source.training is not None
    arrange = _trainer(after.layout, container, recipe)
    saved = _read(source, mapped)
    is_titans = mapped.arrangement.layout is TORCHTITAN
    names = rows_by_name(source, mapped, fused_attention(mapped) if is_titans else transformers_rows(mapped))
    slots = Slots(mapped, after, problems)
    resumption = arrange(Transfer(source, saved, names, slots, recipe))
    mapped, after, unused = slots.finish()

    carried = set(mapped.remapped.origins.values())
    tensors = [
        *(each for own in saved.parameters.values() for each in own.tensors.values()),
        *(each for ema in saved.emas.values() for each in ema.values()),
    ]
    lost = [
        name
        for name in dict.fromkeys([*saved.unread, *unused, *(n for n, _ in tensors)])
        if name not in carried
    ]
    absorbed = dict.fromkeys(lost, ((), "dropped: it cannot cross"))
    warnings = [*resumption.warnings, *_warnings(source, saved, lost, arrange, recipe)]
    mapped = replace(mapped, absorbed={**mapped.absorbed, **absorbed}, warnings=[*mapped.warnings, *warnings])
    after = replace(after, files=resumption.files, step_folder=resumption.folder)
    return mapped, after, replace(resumption, values=saved.read)


def _read(source: Source, mapped: MappedSource) -> SavedState:
    assert source.training is not None
    layout = mapped.arrangement.layout
    if layout is MEGATRON and source.training.megatron:
        return read_megatrons(source.url, source.training, source.training.megatron, mapped)
    if source.training.megatron:
        raise RequestError(f"{source.url} is Megatron's, but is read as {layout.name}", advice=_NO_MODEL)
    if layout is MEGATRON or len(source.ranks) > 1:
        advice = SAVE_AGAIN if layout is MEGATRON else ""
        raise RequestError(f"the training state of {layout.name}'s ranks is not read", advice=advice)
    beside = [name for name in source.unread if name.startswith("optimizer.")]
    advice = _NOT_ITS_OWN.format(beside[0]) if beside else _NO_OPTIMIZER
    return with_names(read_state(source.url, source.training, advice), source, mapped)


def _trainer(layout: Layout, container: Format, recipe: Recipe) -> _Target:
    has_own_names = layout in (HF, TRANSFORMERS, PLAIN)
    if container is DCP and layout is MEGATRON:
        return for_megatron
    if recipe.global_batch_size is not None or recipe.min_lr is not None:
        raise RequestError("--global-batch-size and --min-lr are only for --layout megatron")
    if container is DCP and (has_own_names or layout is TORCHTITAN):
        return for_torchtitan if layout is TORCHTITAN else for_get_state_dict
    if recipe.mesh.world_size == 1 and has_own_names and container is DEEPSPEED:
        return for_deepspeed
    if recipe.mesh.world_size == 1 and layout in (HF, TRANSFORMERS):
        return for_trainer
    ranks = "one rank" if recipe.mesh.world_size == 1 else "ranks"
    raise RequestError(
        f"training state cannot go to {ranks} of {layout.name} as {container.name}", advice=_TARGETS
    )


def _warnings(
    source: Source, saved: SavedState, lost: list[str], arrange: _Target, recipe: Recipe
) -> list[str]:
    assert source.training is not None
    read = {file.name.partition("/")[0] for file in source.training.files}
    behind = [*lost, *(name for name in source.unread if name.rstrip("/") not in read)]
    warnings = [*source.training.warnings, *saved.warnings]
    warnings += [f"not carried over: {some(behind)}"] if behind else []
    warnings.append(
        "random numbers and the data loader's place do not cross. Seed the trainer, and tell it what to skip"
    )
    takes_any_scheduler = arrange is for_megatron or (arrange is for_deepspeed and is_deepspeeds(saved))
    if not (has_torch_scheduler(saved) or takes_any_scheduler):
        warnings.append(
            f"the source has no state of a torch scheduler. The run is at step {saved.counters['step']}"
        )
    if recipe.dtype in ("bfloat16", "float16") and arrange not in (for_deepspeed, for_megatron):
        warnings.append(f"the master weights are now {recipe.dtype}, so the run will not resume exactly")
    if not saved.counters["step"]:
        warnings.append("the source tells no step, so the run is taken to be at step 0")
    if saved.counters["step"] and (rates := assumed_peaks(saved)):
        warnings.append(_NO_PEAK.format(some(map(str, rates))))
    return warnings
