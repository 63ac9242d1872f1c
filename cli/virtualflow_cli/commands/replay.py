"""Run one step of a job again, on this machine, and show what each virtual node did."""

import json
import sys
from pathlib import Path

import click

from virtualflow_cli import options, replay_findings
from virtualflow_cli.formatting import printable
from virtualflow_cli.frameworks import FRAMEWORKS
from virtualflow_cli.job_source import find_on_cluster
from virtualflow_cli.output_lines import warn
from virtualflow_cli.replaying import replay_local

UNEXPLAINED = 1


@click.command(help=__doc__)
@options.job(options.STORED_RUN, metavar=None)
@click.option("--step", required=True, type=int, metavar="N", help="the step, counted from 1 over all calls that train")
@click.option("--json", "as_json", is_flag=True, help="print the findings as JSON")
@click.option("--save", type=Path, metavar="DIR", help="a folder for the step's batch, and the weights before it")
@options.cluster
@options.script("the command that runs the script (default: the job's own, in the code that was submitted)")
def command(
    source: str, step: int, as_json: bool, save: Path | None, cluster: options.ClusterFlags, script: tuple[str, ...]
) -> int:
    if reader := find_on_cluster(source, cluster):
        from virtualflow_cli.remote.replaying import replay_remote

        findings = replay_remote(reader, step, script, save, warn)
    else:
        findings = replay_local(source, step, script, save)
    if as_json:
        print(json.dumps(replay_findings.as_json(step, findings), indent=2))
    lines = replay_findings.verdict(findings.check) if as_json else replay_findings.describe(step, findings)
    saved = [f"Saved batch.npz and {_saved_weights(save)} in {save}."] if save else []
    print(printable("\n".join([*lines, *saved])), file=sys.stderr if as_json else sys.stdout)
    return UNEXPLAINED if findings.check.first_other_step and not findings.check.other_numerics else 0


def _saved_weights(folder: Path) -> str:
    """Returns the name of the weights file that the replay has written, whose suffix is its framework's."""
    paths = [path for each in FRAMEWORKS if (path := folder / f"before{each.weights_suffix}").exists()]
    return max(paths, key=lambda path: path.stat().st_mtime).name if paths else "no weights"
