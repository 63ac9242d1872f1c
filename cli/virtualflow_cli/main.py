"""The command line. A command's module is imported only when it runs, so that the quick ones stay quick."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

JOB = "a local job's DIR, or vfj/NAME"
SOURCE = f"{JOB}, or - for the output of `kubectl get vfj NAME -o json` on standard input"
RUN = "a local job's DIR, or the folder or URL of a job's checkpoints"
AUDIT_EVERY = "have workers check each other at every Nth step; 100 is usual"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="virtualflow", description="Elastic Keras training that ends with the same weights, bit for bit."
    )
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    def cluster_command(name: str, summary: str) -> argparse.ArgumentParser:
        options = (parser := command(name, summary)).add_argument_group("on a cluster, as for kubectl")
        options.add_argument("-n", "--namespace", help="default: the context's")
        options.add_argument("--context", help="default: the current one")
        options.add_argument("--kubeconfig", metavar="FILE", help="default: $KUBECONFIG, or ~/.kube/config")
        return parser

    demo = command("demo", "Train twice, once with resizes and a kill, and compare the weights.")
    demo.add_argument("--flip-bits", action="store_true", help="in their place, have an audit catch a faulty worker")

    command(
        "doctor", "Check this environment's devices, NCCL and equal bits, and print a report. Exits 0 if all is well."
    )

    check = command("check", "Say whether a script keeps its bits through a join and a takeover. Exits 0 if so.")
    check.add_argument("--virtual-nodes", type=int, metavar="V", help="default: the script's, or else 2")
    check.add_argument("--epochs", type=int, default=4, metavar="N", help="the most to run of each fit (default 4)")
    check.add_argument("--steps", type=int, default=3, metavar="N", help="the most to run of each epoch (default 3)")
    check.add_argument("--in-place", action="store_true", help="run in this folder, not in a copy of it")
    check.add_argument("command", nargs="*", metavar="-- COMMAND", help="what runs the script")

    run = command("run", "Run a job as local processes. Run again on the same DIR, it resumes as --resume says.")
    run.add_argument("--dir", required=True, type=Path, help="where state, logs and checkpoints go")
    run.add_argument("-f", "--file", help="a VirtualFlowJob manifest, or - for standard input; other flags override it")
    run.add_argument("--replicas", type=int, metavar="N", help="workers to start with (default 1)")
    run.add_argument("--virtual-nodes", type=int, metavar="V", help="slices of each batch; needed without -f")
    run.add_argument("--batch-size", type=int, metavar="B", help="the global batch (default: the script's)")
    run.add_argument("--checkpoint-every", type=float, metavar="SECONDS", help="default 300")
    run.add_argument("--resume", choices=["IfSame", "Always", "Never"], help="as checkpoint.resume (default IfSame)")
    run.add_argument("--audit-every", type=int, metavar="N", help=AUDIT_EVERY)
    run.add_argument(
        "--engine",
        choices=["zeromq", "tensorflow"],
        default="zeromq",
        help="tensorflow uses NCCL between GPUs, and otherwise TCP on loopback (default zeromq, on Unix sockets)",
    )
    run.add_argument("command", nargs="*", metavar="-- COMMAND", help="what each worker runs")

    submit = cluster_command("submit", "Run a folder of code as a job on a cluster.")
    submit.add_argument("--name", dest="job_name", required=True, metavar="NAME", help="the job's")
    submit.add_argument("--image", required=True, help="the trainer image, or one made from it")
    submit.add_argument("--replicas", type=int, default=1, metavar="N", help="workers to start with (default 1)")
    submit.add_argument("--virtual-nodes", type=int, required=True, metavar="V", help="slices of each batch")
    submit.add_argument("--gpus", type=int, default=0, metavar="N", help="for each worker (default 0)")
    submit.add_argument("--cpus", type=float, metavar="N", help="cores for each worker, such as 4 or 0.5")
    submit.add_argument("--memory", metavar="SIZE", help="for each worker, such as 16Gi")
    submit.add_argument("--code", type=Path, metavar="DIR", help="becomes the command's working directory")
    submit.add_argument("--checkpoint", metavar="PLACE", help="a PersistentVolumeClaim's name, or a bucket's URL")
    submit.add_argument("--checkpoint-every", type=int, metavar="SECONDS", help="default 300")
    submit.add_argument("--resume", choices=["IfSame", "Always", "Never"], help="as checkpoint.resume (default IfSame)")
    submit.add_argument("--batch-size", type=int, metavar="B", help="the global batch (default: the script's)")
    submit.add_argument("--audit-every", type=int, metavar="N", help=AUDIT_EVERY)
    submit.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help="a variable; repeatable")
    submit.add_argument("--env-from", action="append", default=[], metavar="SECRET", help="its keys, as variables")
    submit.add_argument("--queue", help="the LocalQueue in which Kueue admits the workers")
    submit.add_argument(
        "--restricted", action="store_true", help="meet that Pod Security level (default: if the namespace enforces it)"
    )
    submit.add_argument("--follow", action="store_true", help="print the job's output, and exit 0 if it succeeds")
    submit.add_argument("--dry-run", action="store_true", help="print the manifest, and create nothing")
    submit.add_argument("command", nargs="*", metavar="-- COMMAND", help="what each worker runs")

    logs = cluster_command("logs", "Print what a job's workers have printed, those that crashed too.")
    logs.add_argument("job", metavar="JOB", help=JOB)
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job stops")
    logs.add_argument("--worker", type=int, metavar="N", help="only that of the worker with this number")

    scale = cluster_command("scale", "Resize a job.")
    scale.add_argument("dir", metavar="JOB", help=JOB)
    scale.add_argument("replicas", type=int, metavar="N", help="how many workers it should have")

    status = cluster_command("status", "Show what a job is doing, or how it ended.")
    status.add_argument("dir", metavar="SOURCE", help=SOURCE)
    status.add_argument("-w", "--watch", action="store_true", help="show each change, until the job stops")
    status.add_argument("--json", action="store_true", help="print the whole object, as kubectl would")

    report = cluster_command("report", "Write one self-contained page of a job's run.")
    report.add_argument("source", metavar="SOURCE", help=SOURCE)
    report.add_argument("-o", "--output", required=True, type=Path, metavar="FILE.html", help="the page")

    replay = command("replay", "Run one step of a job again, and show what each virtual node did.")
    replay.add_argument("source", metavar="SOURCE", help=RUN)
    replay.add_argument("--step", required=True, type=int, metavar="N", help="from 1, over all fit calls")
    replay.add_argument("--json", action="store_true", help="print the findings as JSON")
    replay.add_argument("--save", type=Path, metavar="DIR", help="for the step's batch, and the weights before it")
    replay.add_argument("command", nargs="*", metavar="-- COMMAND", help="what runs the script (default: DIR's)")

    diff = command("diff", "Find the first step at which two runs part, and what differed. Exits 0 if nothing did.")
    diff.add_argument("a", metavar="A", help=RUN)
    diff.add_argument("b", metavar="B", help="another")

    simulate = command("simulate", "Replay a trace of jobs through a pool's policy.")
    simulate.add_argument("trace", metavar="TRACE.csv", help="one job a line, or - for standard input")
    simulate.add_argument(
        "--gpus", required=True, metavar="N", help="the pool's capacity, or that of each type: v100=4,p100=8"
    )
    simulate.add_argument("--speeds", type=Path, metavar="TABLE.csv", help="how fast each model is on each type")
    simulate.add_argument("--no-mixing", action="store_true", help="give each job one type at a time")
    simulate.add_argument(
        "--policy", choices=["efficient", "fair", "priority"], default="efficient", help="default efficient"
    )
    simulate.add_argument(
        "--grow-seconds",
        type=float,
        default=10,
        metavar="S",
        help="how long a new worker holds its GPU before it helps (default 10)",
    )
    simulate.add_argument("--json", action="store_true", help="print the figures as JSON")
    simulate.add_argument("--plot", type=Path, metavar="FILE", help="draw the allocations, as .png, .svg or .pdf")

    output = cluster_command("output", "Copy the contents of a job's vf.output_dir() into a folder.")
    output.add_argument("source", metavar="JOB", help=f"{JOB}, or the folder or URL of a job's files")
    output.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="made if it is missing")

    export = cluster_command("export", "Write a checkpoint's model as Keras weights.")
    export.add_argument(
        "source", metavar="SOURCE", help="a checkpoint file, or for its newest a job's folder, URL or vfj/NAME"
    )
    export.add_argument("-o", "--output", required=True, type=Path, metavar="FILE.weights.h5", help="the weights")
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    """Python 3.11's argparse takes a list of positionals for empty if a flag follows the one before it."""
    if words[:1] != ["replay"] or "--" not in words:
        return build_parser().parse_args(words)
    arguments = build_parser().parse_args(words[: words.index("--")])
    arguments.command = words[words.index("--") + 1 :]
    return arguments


def main(words: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if words is None else words))
    from virtualflow_cli.errors import UserError

    try:
        return int(importlib.import_module(f"virtualflow_cli.{arguments.name}").main(arguments))
    except BrokenPipeError:  # Its reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print(f"virtualflow: {error}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        if error.name not in ("tensorflow", "keras"):
            raise
        print(f"virtualflow: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
