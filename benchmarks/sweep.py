"""A sweep that finds nothing new among many published steps: its time and its requests."""

import functools
import io
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import fsspec

from benchmarks.measuring import Run, benchmark, interleave, measure, median, print_table, spread
from benchmarks.relay import Relay
from benchmarks.servers import as_default_prefect, as_default_store
from benchmarks.service import deployment_run

_KEYS = 180
_BATCH = 200
_PUBLISH = "import sys; from benchmarks.sweep import publish; publish(sys.argv[1], int(sys.argv[2]))"


def publish(root: str, steps: int) -> None:
    """Converts step 0. The others are copies of it, each with a manifest that names its own source."""
    import torch

    import shardflow

    is_remote = "://" in root
    store, path = fsspec.url_to_fs(root, **{} if is_remote else {"auto_mkdir": True})
    store.makedirs(path, exist_ok=True)
    weights = io.BytesIO()
    torch.save({f"layers.{layer}.weight": torch.ones(4) for layer in range(_KEYS)}, weights)
    store.pipe_file(f"{path}/runs/step-0/model.pt", weights.getvalue())
    shardflow.convert(f"{root}/runs/step-0", f"{root}/releases/step-0")
    release = {Path(name).name: store.cat_file(name) for name in store.find(f"{path}/releases/step-0")}
    manifest = json.loads(release["model.shardflow.json"])
    for first in range(1, steps, _BATCH):
        batch = range(first, min(first + _BATCH, steps))
        store.pipe({f"{path}/runs/step-{step}/model.pt": weights.getvalue() for step in batch})
        files: dict[str, bytes] = {}
        for step in batch:
            source = f"{root}/runs/step-{step}/model.pt"
            manifest["source"]["url"], manifest["source_modified"] = source, time.time()
            if not is_remote:
                manifest["source"]["files"][0]["identity"] = f"mtime:{os.stat(source).st_mtime_ns}"
            release["model.shardflow.json"] = json.dumps(manifest, indent=1).encode()
            files |= {f"{path}/releases/step-{step}/{name}": data for name, data in release.items()}
        store.pipe(files)


def main() -> None:
    with benchmark(__doc__, steps=10_000) as (folder, arguments), as_default_store(folder) as endpoint:
        steps, disk, bucket = arguments.steps, f"{folder}/disk", "s3://sweep"
        (folder / "empty" / "runs").mkdir(parents=True)
        for root in (disk, bucket):
            measure([sys.executable, "-c", _PUBLISH, root, steps])
        store = fsspec.filesystem("s3", endpoint_url=endpoint, use_listings_cache=False)
        requests: dict[str, Counter[str]] = {}

        def sweep(name: str, root: str, cached: bool = True, **parameters: int) -> Run:
            if not cached and (cache := store.find(f"{root}/releases/.shardflow-cache")):
                store.rm(cache)
            relay.methods.clear()
            places = {"source": f"{root}/runs", "dest": f"{root}/releases"}
            run = measure(deployment_run("sweep/scheduled", **places, **parameters))
            requests[name] = Counter(relay.methods)
            return run

        cases = {
            "None": functools.partial(sweep, root=f"{folder}/empty"),
            f"{steps:,} on a disk": functools.partial(sweep, root=disk),
            f"{steps:,} on MinIO, before there is a cache": functools.partial(
                sweep, root=bucket, cached=False
            ),
            f"{steps:,} on MinIO": functools.partial(sweep, root=bucket),
            f"The same with `keep={steps}`": functools.partial(sweep, root=bucket, keep=steps),
        }
        with Relay(endpoint) as relay:
            os.environ["AWS_ENDPOINT_URL"] = relay.endpoint
            with as_default_prefect(folder):
                contenders = {name: functools.partial(case, name) for name, case in cases.items()}
                runs = interleave(contenders, arguments.repeats)
        rows = [
            [name, spread(each), f"{median(each) / median(runs['None']):.1f}", _counts(requests[name])]
            for name, each in runs.items()
        ]
        print_table(["Published steps", "Seconds", "Ratio", "Requests"], rows)


def _counts(methods: Counter[str]) -> str:
    return ", ".join(f"{number:,} {method}" for method, number in methods.most_common())


if __name__ == "__main__":
    main()
