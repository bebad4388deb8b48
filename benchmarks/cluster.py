"""One Ray worker against two, bucket to bucket. Each worker's link is capped, to be its limit."""

import contextlib
import functools
import os
from collections import defaultdict

from benchmarks.measuring import Run, benchmark, convert, interleave, median, print_table, spread, verdict
from benchmarks.relay import Relay
from benchmarks.s3 import DEST, SOURCE, settled, upload_source
from benchmarks.servers import as_default_prefect, as_default_store, quiet_ray, ray_cluster


def main() -> None:
    with (
        benchmark(__doc__, layers=1, rate=24, repeats=1) as (folder, arguments),
        as_default_store(folder) as endpoint,
        as_default_prefect(folder),
        contextlib.ExitStack() as stack,
    ):
        source, store = upload_source(folder, arguments.layers)
        size = source.stat().st_size
        links = [stack.enter_context(Relay(endpoint, rate=arguments.rate * 1e6)) for _ in range(2)]
        own = stack.enter_context(Relay(endpoint))
        os.environ |= quiet_ray(folder) | {"AWS_ENDPOINT_URL": own.endpoint}
        traffic: dict[int, list[float]] = defaultdict(list)

        def job(workers: int) -> Run:
            before = [link.bytes for link in (own, *links)]
            with ray_cluster([{"AWS_ENDPOINT_URL": link.endpoint} for link in links[:workers]]) as ray:
                run = settled(
                    convert(SOURCE, DEST, "--tp=4", "--memory=128MiB", f"--cluster={ray.address}"), store
                )
            traffic[workers] = [
                (link.bytes - old) / size for link, old in zip((own, *links), before, strict=True)
            ]
            return run

        runs = interleave({str(n): functools.partial(job, n) for n in (1, 2)}, arguments.repeats)
        rows = []
        for workers, each in runs.items():
            gain, (driver, *shares) = median(runs["1"]) / median(each), traffic[int(workers)]
            target = f" (at least 1.7: {verdict(gain >= 1.7)})" if workers == "2" else ""
            rows.append([workers, spread(each), f"{gain:.2f}{target}", f"{sum(shares):.2f}", f"{driver:.4f}"])
        title = f"Workers, for {size / 1e9:.2f} GB at {arguments.rate} MB/s each"
        print_table(
            [title, "Seconds: median (range)", "Speed-up", "Their traffic / size", "The run's own"], rows
        )


if __name__ == "__main__":
    main()
