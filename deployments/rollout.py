"""An automation that rolls out each training run's newest release: `python deployments/rollout.py`.

Put your own step where it prints. For an evaluation of every release, leave out the trigger's `match`.
"""

import hashlib

from prefect import flow
from prefect.events import DeploymentEventTrigger
from prefect.variables import Variable

NEWEST_RELEASE = DeploymentEventTrigger(
    expect={"shardflow.release.published"},
    match={"shardflow.newest": "true", "shardflow.step": "!"},  # any step but the empty one
    parameters={name: f"{{{{ event.payload.{name} }}}}" for name in ("dest", "run", "epoch", "step")},
)


@flow(log_prints=True)
def roll_out(dest: str, run: str, epoch: int, step: int) -> None:
    """Runs can start out of order, or be retried much later, so the step that is live is remembered."""
    live = f"rollout-{hashlib.sha256(run.encode()).hexdigest()[:16]}"
    if [epoch, step] <= Variable.get(live, default=[]):
        print(f"step {step} is not newer than the live one")
        return
    print(f"rolling out {dest}")
    Variable.set(live, [epoch, step], overwrite=True)


if __name__ == "__main__":
    roll_out.serve(name="newest", triggers=[NEWEST_RELEASE], global_limit=1)
