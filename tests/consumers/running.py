"""Run a driver in its consumer's environment."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.checkpoints import save_json
from tests.consumers.logits import TOKENS, TOKENS_WITH_IMAGE

_DRIVERS = Path(__file__).parent / "drivers"
_ENVIRONMENTS = Path(__file__).parents[2] / ".consumers"
_TIMEOUT = 900


def run(driver, environment, folder, jobs, **mesh):
    python = _ENVIRONMENTS / environment / "bin" / "python"
    assert python.exists(), f"{python} is missing: `make test-consumers` builds it"
    jobs = [{field: str(value) for field, value in job.items()} for job in jobs]
    request = save_json(
        {"tokens": TOKENS, "tokens_with_image": TOKENS_WITH_IMAGE, "jobs": jobs} | mesh,
        folder / "request.json",
    )
    # The consumers wrap small functions in torch.compile; compiling them takes longer than a job.
    variables = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    log = folder / "driver.log"
    with log.open("w") as output:
        command = [python, _DRIVERS / f"run_{driver}.py", request]
        process = subprocess.Popen(
            command, env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        status = process.wait(_TIMEOUT)
    finally:
        # The ranks would outlive a driver that hangs or is interrupted.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert status == 0, f"{log} ends:\n{log.read_text()[-4000:]}"


def batches(tmp_path_factory, run_batch):
    """A driver starts slowly, so `run_batch(folder, *key)` runs once for all the tests that share a key."""
    folders = {}

    def folder_of(*key):
        if key not in folders:
            folders[key], folder = None, tmp_path_factory.mktemp("batch")
            run_batch(folder, *key)
            folders[key] = folder
        return folders[key] or pytest.fail(f"the batch {key} failed in an earlier test", pytrace=False)

    return folder_of
