"""Has a job's script run one of its steps again, in a process on this machine."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from virtualflow.core.checkpoint.store import damage_of
from virtualflow.core.errors import FatalError
from virtualflow.core.protocol.replay_messages import FINDINGS, REPLAY_VARIABLE, STEPS_TAKEN, Findings, ReplayRequest
from virtualflow_api.job import trainer_container
from virtualflow_cli.errors import UserError
from virtualflow_cli.formatting import printable
from virtualflow_cli.local.job_spec import job_of_command
from virtualflow_cli.local.launch import launch_settings, require_program
from virtualflow_cli.stored_run import StoredRun, find_run


def replay_local(source: str, step: int, script: Sequence[str], save: Path | None) -> Findings:
    """Replays a job whose folder or URL this machine can read."""
    check_arguments(step, save)
    run = find_run(source)
    if not (script or run.job):
        raise UserError(f"{source} does not say how to run the script. Add that: -- python train.py")
    container = trainer_container(run.job.spec.template) if run.job else {}
    directory = container.get("workingDir") or (run.local.started_in() if run.local else None)
    with tempfile.TemporaryDirectory(prefix="virtualflow-replay-") as scratch:
        return run_script(plan(run, step, save, Path(scratch)), container, directory, script)


def check_arguments(step: int, save: Path | None) -> None:
    if step < 1:
        raise UserError(f"--step is {step}. Steps count from 1.")
    if save and save.is_file():
        raise UserError(f"--save is {save}, which is a file. Give a folder.")


def plan(run: StoredRun, step: int, save: Path | None, scratch: Path) -> ReplayRequest:
    """Checks the step against the job's record, chooses the checkpoint to replay from, and fetches what that needs."""
    try:
        request = _request(run, step, save, scratch)
    except FatalError as error:
        raise UserError(str(error)) from None
    run.fetch("calls/", "output/")
    return request


def _request(run: StoredRun, step: int, save: Path | None, scratch: Path) -> ReplayRequest:
    checkpoints, numbers = run.checkpoint_steps(), run.steps.numbers()
    last = run.steps.read(numbers[-1]) if numbers else None
    known = [
        run.job.status.step if run.job else 0,
        *checkpoints.values(),
        *(last.records if last else ()),
    ]
    # The step after the last is the one at which a job has crashed.
    if step > max(known) + 1:
        raise UserError(f"--step is {step}, but the job has taken {max(known)} step(s).")
    if run.job:
        nodes, batch_size = run.job.spec.virtual_nodes, run.job.spec.global_batch_size
    else:
        records = [call for _, tree in run.checkpoints() for call in (tree, *tree["journal"]["records"])]
        prints = [note.fingerprint for note in (last.notes if last else ())] + [
            r.get("fingerprint", {}) for r in records
        ]
        if not (nodes := next((int(each["virtual nodes"]) for each in prints if "virtual nodes" in each), 0)):
            raise UserError(f"Nothing in {run.folder.url} is whole enough to say how many virtual nodes the job had.")
        batch_size = last.notes[-1].global_batch_size if last and last.notes else None
    if save:
        save.mkdir(parents=True, exist_ok=True)
    name, start = _newest_whole(run, [(name, saved) for name, saved in checkpoints.items() if saved < step])
    print(f"Replaying from {f'the checkpoint at step {start}' if name else 'the start'}.", file=sys.stderr, flush=True)
    return ReplayRequest(
        step=step,
        storage=run.folder.url,
        checkpoint=name,
        virtual_nodes=nodes,
        global_batch_size=batch_size,
        scratch=scratch,
        save_in=save.absolute() if save else None,
    )


def _newest_whole(run: StoredRun, checkpoints: list[tuple[str, int]]) -> tuple[str | None, int]:
    """Returns the name and the step of the first checkpoint that is not damaged, or (None, 0) for the start."""
    for name, step in checkpoints:
        run.fetch(f"checkpoints/{name}", "checkpoints/frozen/")
        if not (damage := damage_of(run.folder / "checkpoints", name)):
            return name, step
        print(printable(f"Passing over {name}, which is damaged: {damage}."), file=sys.stderr)
    return None, 0


def run_script(
    request: ReplayRequest,
    container: dict[str, Any],
    directory: str | None,
    script: Sequence[str],
    packages: Path | None = None,
) -> Findings:
    """Runs the container's command in `directory`, or else `script` here, and returns the findings that it wrote."""
    if script:
        container = {"env": container.get("env")} | trainer_container(job_of_command(script, Path()).spec.template)
        directory = None
    words, environment = launch_settings(container)
    if packages:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(packages)]))
    require_program(words[0], directory, environment)
    environment[REPLAY_VARIABLE] = request.model_dump_json()
    code = subprocess.run(words, cwd=directory, env=environment, stdout=sys.stderr, stdin=subprocess.DEVNULL).returncode
    if (request.scratch / FINDINGS).exists():
        return Findings.model_validate_json((request.scratch / FINDINGS).read_bytes())
    if code:
        unsaved = " Whatever it could save is in the folder of --save." if request.save_in else ""
        raise UserError(
            f"The script failed before step {request.step}, or in its callbacks or input, with exit code {code}. "
            f"It must be the job's script, with the job's data and environment.{unsaved}"
        )
    if not (request.scratch / STEPS_TAKEN).exists():
        raise UserError("The command ended without calling vf.init().")
    raise UserError(
        f"--step is {request.step}, but the script ends after {(request.scratch / STEPS_TAKEN).read_text()} step(s)."
    )
