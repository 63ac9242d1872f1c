"""Run one step of a job again, and show what each virtual node did."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from virtualflow.core.checkpoint.store import damage_of
from virtualflow.core.errors import FatalError
from virtualflow.core.protocol.replay_messages import FINDINGS, REPLAY_VARIABLE, STEPS_TAKEN, Findings, ReplayRequest
from virtualflow_api.job import trainer_container
from virtualflow_cli import options, replay_findings
from virtualflow_cli.errors import UserError
from virtualflow_cli.formatting import printable
from virtualflow_cli.frameworks import FRAMEWORKS
from virtualflow_cli.local.job_spec import job_of_command
from virtualflow_cli.local.launch import launch_settings, require_program
from virtualflow_cli.stored_run import StoredRun, find_run

UNEXPLAINED = 1


@click.command(help=__doc__)
@click.argument("source", help=options.STORED_RUN)
@click.option("--step", required=True, type=int, metavar="N", help="the step, counted from 1 over all calls that train")
@click.option("--json", "as_json", is_flag=True, help="print the findings as JSON")
@click.option("--save", type=Path, metavar="DIR", help="a folder for the step's batch, and the weights before it")
@options.script("the command that runs the script (default: the one of the job in DIR)")
def command(source: str, step: int, as_json: bool, save: Path | None, script: tuple[str, ...]) -> int:
    if step < 1:
        raise UserError(f"--step is {step}. Steps count from 1.")
    run = find_run(source)
    if not (script or run.job):
        raise UserError(f"{source} does not say how to run the script. Add that: -- python train.py")
    with tempfile.TemporaryDirectory(prefix="virtualflow-replay-") as scratch:
        try:
            request = _request(run, step, save, Path(scratch))
        except FatalError as error:
            raise UserError(str(error)) from None
        findings = _replay(run, script, request)
    if as_json:
        print(json.dumps(replay_findings.as_json(request.step, findings), indent=2))
    lines = replay_findings.verdict(findings.check) if as_json else replay_findings.describe(request.step, findings)
    saved = [f"Saved batch.npz and {_saved_weights(save)} in {save}."] if save else []
    print(printable("\n".join([*lines, *saved])), file=sys.stderr if as_json else sys.stdout)
    return UNEXPLAINED if findings.check.first_other_step and not findings.check.other_numerics else 0


def _saved_weights(folder: Path) -> str:
    """Returns the name of the weights file that the replay has written, whose suffix is its framework's."""
    paths = [path for each in FRAMEWORKS if (path := folder / f"before{each.weights_suffix}").exists()]
    return max(paths, key=lambda path: path.stat().st_mtime).name if paths else "no weights"


def _request(run: StoredRun, step: int, save: Path | None, scratch: Path) -> ReplayRequest:
    """Checks the step against the job's record, and chooses the checkpoint from which to replay."""
    checkpoints, numbers = list(run.checkpoints()), run.steps.numbers()
    last = run.steps.read(numbers[-1]) if numbers else None
    known = [
        run.job.status.step if run.job else 0,
        *(tree["step"] for _, tree in checkpoints),
        *(last.records if last else ()),
    ]
    # The step after the last is the one at which a job has crashed.
    if step > max(known) + 1:
        raise UserError(f"--step is {step}, but the job has taken {max(known)} step(s).")
    if run.job:
        nodes, batch_size = run.job.spec.virtual_nodes, run.job.spec.global_batch_size
    else:
        records = [call for _, tree in checkpoints for call in (tree, *tree["journal"]["records"])]
        prints = [note.fingerprint for note in (last.notes if last else ())] + [
            r.get("fingerprint", {}) for r in records
        ]
        if not (nodes := next((int(each["virtual nodes"]) for each in prints if "virtual nodes" in each), 0)):
            raise UserError(f"Nothing in {run.folder.url} is whole enough to say how many virtual nodes the job had.")
        batch_size = last.notes[-1].global_batch_size if last and last.notes else None
    if save and save.is_file():
        raise UserError(f"--save is {save}, which is a file. Give a folder.")
    if save:
        save.mkdir(parents=True, exist_ok=True)
    name, start = _newest_whole(run, [(name, tree["step"]) for name, tree in checkpoints if tree["step"] < step])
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
        if not (damage := damage_of(run.folder / "checkpoints", name)):
            return name, step
        print(printable(f"Passing over {name}, which is damaged: {damage}."), file=sys.stderr)
    return None, 0


def _replay(run: StoredRun, script: tuple[str, ...], request: ReplayRequest) -> Findings:
    """Runs the script with the request in its environment, and returns the findings that it wrote."""
    container = trainer_container(run.job.spec.template) if run.job else {}
    directory = None if script else container.get("workingDir") or _started_in(run)
    if script:
        container = {"env": container.get("env")} | trainer_container(job_of_command(script, Path()).spec.template)
    words, environment = launch_settings(container)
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


def _started_in(run: StoredRun) -> str | None:
    """Returns the folder in which a local job was last started, if that still exists."""
    noted = run.local and run.local.working_directory
    path = os.fsdecode(noted.read_bytes()) if noted and noted.exists() else ""
    return path if os.path.isdir(path) else None
