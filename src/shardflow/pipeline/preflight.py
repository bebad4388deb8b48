"""All that is settled before a weight moves: the plan, where it is written, and its budget."""

from collections import Counter
from dataclasses import replace
from pathlib import PurePosixPath

from shardflow.errors import RequestError
from shardflow.mapping.binding import MappedSource
from shardflow.pipeline.companions import find_companions
from shardflow.pipeline.fingerprint import fingerprint, resolved_recipe
from shardflow.pipeline.job import Job, Planned
from shardflow.planning.plan import Plan, make_plan
from shardflow.planning.targeting import Target, resolve_target
from shardflow.runtime.budget import Reads
from shardflow.schema.manifest import SUFFIX
from shardflow.schema.recipe import OPTIONS, Recipe
from shardflow.source.candidates import is_weights_name
from shardflow.source.fetched import Source
from shardflow.storage.copying import least_memory
from shardflow.storage.folder import WritableFolder
from shardflow.storage.locate import locate_writable, options_for
from shardflow.verifier.cost import checking_expansion
from shardflow.wording import mebibytes, some


def plan_release(job: Job, source: Source, mapped: MappedSource) -> Planned:
    recipe, model = job.recipe, mapped.identity.model
    if recipe.dest is None:
        raise RequestError("the request is not valid", ["dest: required"])
    target = resolve_target(source, mapped, recipe)
    plan = make_plan(source, target, recipe)
    _check_device(recipe)
    dest = locate_writable(recipe.dest, recipe.dest_option)
    job.callback(dest.close)
    companions, warnings = find_companions(job, model, dest)
    plan = replace(plan, companions=companions)
    warnings += [*_file_like(dest), *_over_the_limit(plan, recipe)]
    target = replace(target, warnings=(*target.warnings, *warnings))
    _check_names(plan, target)
    if dest.address_of(plan.manifest) in source.addresses:  # sharding a release in place
        plan = replace(plan, manifest=f"{plan.name}.tp{recipe.tp}{SUFFIX}")
    elsewhere = _staging_elsewhere(recipe, dest)
    _check_transfers(recipe, plan, dest, elsewhere)
    for_checking = checking_expansion(target.keymap, plan.ranks)
    budget = plan.budget(recipe.memory, Reads.of(source.all_files), elsewhere or dest, for_checking)
    resolved = resolved_recipe(recipe, source, target, plan)
    identity = fingerprint(resolved, source, model, target, plan)
    return Planned(source, model, target, plan, dest, elsewhere, budget, resolved, identity)


def _file_like(dest: WritableFolder) -> list[str]:
    if not is_weights_name(dest.url.rstrip("/").rpartition("/")[2].lower()):
        return []
    advice = "To name the files, give the folder around it, with --name and --format"
    return [f"{dest.url} is named like a file, but a destination is a folder. {advice}"]


def _over_the_limit(plan: Plan, recipe: Recipe) -> list[str]:
    """A default is no request, so it draws no warning."""
    if (limit := recipe.max_file_size) == OPTIONS["max_file_size"].default:
        return []
    large = [file.name for file in plan.weights if len(file.tensors) > 1 and file.tensor_bytes > limit]
    reason = "only safetensors for one rank, for vllm or for sglang are written in parts"
    return [f"--max-file-size has no effect on {some(large, 2)}: {reason}"] if large else []


def _check_device(recipe: Recipe) -> None:
    """A dry run too should know."""
    if recipe.cluster and recipe.device.startswith("cuda:"):
        advice = "Ray picks the GPUs: give cuda."
        raise RequestError(f"cannot use --device {recipe.device} on a cluster", advice=advice)
    if recipe.device.startswith("cuda") and not recipe.cluster:
        from shardflow.runtime.devices import choose_device

        choose_device(recipe.device)


def _staging_elsewhere(recipe: Recipe, dest: WritableFolder) -> WritableFolder | None:
    if recipe.staging is None:
        return None
    folder = locate_writable(
        recipe.staging, options_for(recipe.staging, recipe.dest or "", recipe.dest_option)
    )
    return None if folder.address_of("") == dest.address_of("") else folder


def _check_transfers(
    recipe: Recipe, plan: Plan, dest: WritableFolder, elsewhere: WritableFolder | None
) -> None:
    staging = elsewhere or dest
    if recipe.cluster and not staging.joinable:
        advice = "Give --staging a bucket on S3, or a folder that they all share."
        raise RequestError(f"a cluster's workers cannot write to {staging.url} together", advice=advice)
    needed = least_memory(dest, max(file.blueprint.size for file in plan.weights))
    if elsewhere is not None and needed > recipe.memory:
        raise RequestError(f"uploading to {dest.url} needs at least --memory {mebibytes(needed)}")
    needed = max((least_memory(staging, companion.file.size) for companion in plan.companions), default=0)
    if needed > recipe.memory:
        raise RequestError(f"copying the companions needs at least --memory {mebibytes(needed)}")


def _check_names(plan: Plan, target: Target) -> None:
    loaded, naming = [file.name for file in plan.weights], target.keymap.target.layout.naming
    names = Counter(plan.names)
    folders = {str(folder) for name in names for folder in PurePosixPath(name).parents}
    problems = [
        f"two files would be called {name}" for name, number in names.items() if number > 1 or name in folders
    ]
    problems += [
        f"a consumer would take {companion.name} for part of the weights"
        for companion in plan.companions
        if names[companion.name] == 1 and naming.mistakable(companion.name, plan.name, loaded)
    ]
    if problems:
        raise RequestError("cannot publish these companions", problems)
