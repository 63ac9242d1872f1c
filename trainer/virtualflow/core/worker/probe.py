"""A worker's part in `virtualflow check`: it notes its state after each iteration, and hands over when told to."""

import json
import os
import signal
import time
from pathlib import Path

from pydantic import BaseModel

from virtualflow.core.call import Call
from virtualflow.core.host.state_machine import StateMachine

PROBE_VARIABLE = "VIRTUALFLOW_CHECK"
MAX_FITS = 6


class Observation(BaseModel):
    """A worker's state after one iteration, as hashes."""

    call: int
    iteration: int
    step: int
    worker: int
    trains: bool
    hashes: dict[str, str | None]
    """A hash of each piece of state, under a name fit for a person. Causes come before their effects."""


class Probe(BaseModel):
    """What `virtualflow check` asks of a worker."""

    folder: Path
    epochs: int
    steps: int
    """A call is cut short after `epochs` epochs, and an epoch or an evaluation after this many steps."""
    takeovers: list[tuple[int, int]] = []
    """Each is the call and iteration after which the next worker joins. The one before leaves an iteration later."""

    fits: int = 0

    @classmethod
    def from_environment(cls) -> "Probe | None":
        text = os.environ.pop(PROBE_VARIABLE, "")
        return cls.model_validate_json(text) if text else None

    def count_fit(self) -> None:
        """Counts a call that trains, and ends a script that has made enough of them."""
        self.fits += 1
        if self.fits > MAX_FITS:
            raise SystemExit

    def limit(self, *steps: int | None) -> int:
        return min([self.steps, *filter(None, steps)])

    def wait_for_turn(self, worker: int) -> None:
        parent = os.getppid()
        while worker and not (self.folder / f"join-{worker}").exists():
            if os.getppid() != parent:
                os._exit(1)
            time.sleep(0.1)

    def after_iteration(self, call: Call, group_size: int, machine: StateMachine) -> None:
        worker = machine.life.worker
        self.observe(call, call.iteration, worker)
        if worker < len(self.takeovers):
            if group_size > 1 and worker == min(machine.life.membership.member_ids):
                os._exit(128 + signal.SIGTERM)
            if (call.index, call.iteration) == self.takeovers[worker]:
                (self.folder / f"join-{worker + 1}").touch()
                machine.wait_until(lambda life: worker + 1 in life.newest.member_ids or life.abandoned)

    def observe(self, call: Call, iteration: int, worker: int) -> None:
        seen = Observation(
            call=call.index,
            iteration=iteration,
            step=call.progress.step,
            worker=worker,
            trains=call.trained_model is not None,
            hashes=call.task.observe(),
        )
        with (self.folder / f"worker-{worker}.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(seen.model_dump()), file=file)
