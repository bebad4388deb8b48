import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def gloo_job():
    def run(job, folder):
        command = [sys.executable, "-m", "tests.oracles.training_jobs", job, folder]
        done = subprocess.run(
            command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=400
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return folder

    return run


@pytest.fixture(scope="session")
def saved(gloo_job, tmp_path_factory):
    """What four real processes saved. Tests that change any of it work on a copy."""
    return gloo_job("save", tmp_path_factory.mktemp("saved"))
