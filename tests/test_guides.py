"""The guides' commands run as they are written, on the real SmolLM2, and print what the guides show.

REWRITE_GUIDES=1 puts the real output into the guides instead.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardflow
from benchmarks.servers import free_port, serving_until_interrupted
from tests.examples import GUIDES, steps
from tests.oracles import adapters

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHOWN_ADDRESS = "127.0.0.1:4200"
WITH_INPUTS = {"export-a-training-run.md", "run-as-a-service.md", "merge-and-quantise.md", "resume-a-run.md"}

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Terminal:
    """A reader's shell in `folder`. It keeps exported variables, and leaves `shardflow serve` running."""

    def __init__(self, folder, servers):
        self.folder, self.servers, self.port = folder, servers, free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.variables = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PREFECT_HOME": str(folder / "prefect"),
        }

    def enter(self, command):
        """What it prints, with the folder and the port as the guides write them."""
        command = command.replace("\\\n", "").replace(SHOWN_ADDRESS, self.address)
        words = shlex.split(command)
        if words[0] == "export":
            self.variables.update(word.split("=", 1) for word in words[1:])
            return ""
        printed = self._serve(words) if words[:2] == ["shardflow", "serve"] else self._run(command)
        return printed.replace(str(self.folder), ".").replace(self.address, SHOWN_ADDRESS)

    def _serve(self, words):
        log, command = self.folder / "serve.log", [*words, "--port", str(self.port)]
        self.servers.enter_context(serving_until_interrupted(command, log, self.variables))
        return "".join(log.read_text().partition("Ctrl-C stops it.\n")[:2])

    def _run(self, command):
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=self.folder,
            env=os.environ | self.variables,
            capture_output=True,
            text=True,
        )
        # Progress comes first on stderr, and how many lines it takes depends on the machine's speed.
        complaint = re.search(r"^(warning|error): .*|\Z", done.stderr, re.S | re.M)
        assert done.returncode == (2 if complaint[1] == "error" else 0), done.stdout + done.stderr
        return done.stdout + complaint[0]


def without_times(output):
    """And without what depends on the file system, or on the order of errors that are all but equal."""
    output = re.sub(r"(\d%  )model\.layers\S+", r"\1", output)
    output = re.sub(r"^  stored .*", "  stored", output, flags=re.M)
    return re.sub(
        r"^  time .*", lambda line: re.sub(r"\d+\.\d|cpu|cuda\S*", "_", line[0]), output, flags=re.M
    )


def follow(guide, folder):
    with contextlib.ExitStack() as servers:
        terminal, page = Terminal(folder, servers), GUIDES[guide]
        for command, shown in steps(guide):
            printed = terminal.enter(command)
            if os.environ.get("REWRITE_GUIDES") and without_times(printed) != without_times(shown):
                page.write_text(page.read_text().replace(f"$ {command}\n{shown}", f"$ {command}\n{printed}"))
            else:
                assert without_times(printed) == without_times(shown), command


@pytest.fixture
def folder(tmp_path):
    """Each guide leaves hundreds of megabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """The `runs` folder of the guides, and the model that was saved in it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    last_layer = model.requires_grad_(False).model.layers[-1].requires_grad_()
    optimizer, tokens = torch.optim.AdamW(last_layer.parameters()), torch.arange(8)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()

    runs = tmp_path_factory.mktemp("runs")
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=runs / "chat" / "step-1", no_dist=True)
    an_hour_ago = time.time() - 3600  # so that a sweep takes it for finished
    for path in runs.rglob("*"):
        os.utime(path, (an_hour_ago, an_hour_ago))
    yield runs, model.bfloat16()
    shutil.rmtree(runs)


@pytest.fixture
def trained(training, folder):
    runs, model = training
    shutil.copytree(runs, folder / "runs", copy_function=os.link)
    return model


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_export_a_training_run(folder, trained, monkeypatch):
    follow(guide := "export-a-training-run.md", folder)
    monkeypatch.chdir(folder)
    exec(re.search(r"```python\n(.*?)```", GUIDES[guide].read_text(), re.S)[1], loaded := {})
    assert_same_weights(loaded["model"], trained)
    assert loaded["tokenizer"].chat_template


def test_run_as_a_service(folder, trained):
    follow("run-as-a-service.md", folder)
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(folder / "export"), trained)


def test_resume_a_run(folder, trained):
    follow("resume-a-run.md", folder)
    key = "model.layers.29.mlp.up_proj.weight"
    moments = shardflow.load(folder / "runs/chat/step-1", select="optimizer.state", source_layout="plain")
    written = torch.load(folder / "for-deepspeed/global_step1/zero" / key / "exp_avg.pt")
    assert torch.equal(written["param"], moments[f"{key}.exp_avg"])


def test_merge_and_quantise(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM)
    adapters.trained(model, target_modules=["q_proj", "v_proj"]).save_pretrained(folder / "lora")
    follow("merge-and-quantise.md", folder)
    found = transformers.AutoModelForCausalLM.from_pretrained(folder / "merged")
    expected = adapters.merged_by_peft(model, folder / "lora")
    adapters.assert_within_one_unit(found.state_dict(), expected.state_dict(), model.state_dict())


@pytest.mark.parametrize("guide", sorted(GUIDES.keys() - WITH_INPUTS))
def test_a_guide_that_starts_from_the_hub(folder, guide):
    assert steps(guide)
    follow(guide, folder)
