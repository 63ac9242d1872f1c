"""Renders the HTML page around the picture. As a file, the page has no script, and loads nothing."""

import base64
import hashlib
import html
import shlex
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from virtualflow_api.history import Spike
from virtualflow_api.job import Job
from virtualflow_cli.formatting import DIGEST_MEANING, duration, latest_metrics, notable_conditions, printable, progress
from virtualflow_cli.local.unattended import state_of
from virtualflow_cli.report.charts import draw
from virtualflow_cli.report.history import RunHistory
from virtualflow_operator.control.storage import storage_under

MAX_ROWS = 1000
HEAD = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
"""
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
STYLE = """<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 1010px; margin: 20px auto; padding: 0 16px }
h1 { font-size: 22px; margin: 0 0 6px } h2 { font-size: 16px; margin: 22px 0 4px }
h1, td { overflow-wrap: anywhere } svg { width: 100%; height: auto; margin-top: 10px }
table { border-collapse: collapse } th { text-align: left; color: #666; font-weight: normal; white-space: nowrap }
th, td { padding: 1px 18px 1px 0; vertical-align: top }
td { white-space: nowrap } td:last-child { white-space: pre-wrap }
body[data-trouble]::before { content: attr(data-trouble); display: block; position: sticky; top: 0 }
body[data-trouble]::before { padding: 8px; margin-bottom: 8px; background: #ffe9a8 }
</style>"""


def render(job: Job, history: RunHistory, folder: Path | None, script: str = "") -> str:
    """Returns the page. It may run no other script than `script`, which may ask only the page's own server."""
    policy, head = POLICY, STYLE
    if script:
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy += f"; script-src 'sha256-{digest}'; connect-src 'self'"
        head += f"<script>{script}</script>"
    head = f'{HEAD}<meta http-equiv="Content-Security-Policy" content="{policy}">\n{head}'
    return "\n".join([head, *_body(job, history), *_spikes(job, history, folder), "</html>\n"])


def _body(job: Job, history: RunHistory) -> Iterator[str]:
    yield _element("title", f"{job.metadata.name}: VirtualFlow report")
    yield _element("h1", f"{job.metadata.name}: {state_of(job)}")
    rows = (f"<tr>{_element('th', name)}{_element('td', value)}</tr>" for name, value in _summary(job, history))
    yield f"<table>{''.join(rows)}</table>"
    yield draw(job, history) if history.last_step or history.marks else _element("p", "The job has not taken a step.")
    if wrong := job.status.wrong_workers:
        yield _element("h2", "Workers that computed wrongly")
        yield _table(["Name", "Node", "GPU", "Caught at step"], ([w.name, w.node, w.gpu, w.step] for w in wrong))
    if workers := job.status.workers + job.status.other_workers:
        yield _element("h2", "Workers at the end" if job.status.finished else "Workers")
        yield _table(
            ["Name", "Group", "Virtual nodes", "Virtual nodes a second", "State"],
            (
                [w.name, w.group, w.virtual_nodes, w.speed, w.state or ("Chief" if w.chief else "Member")]
                for w in workers
            ),
        )
    if marks := [mark for mark in history.marks if mark.kind != "checkpoint"]:
        title = f"Resizes{', audits' * any(mark.kind == 'audit' for mark in marks)} and crashes"
        yield _element("h2", f"{title}{f': the latest {MAX_ROWS}' if len(marks) > MAX_ROWS else ''}")
        yield _table(
            ["Time (UTC)", "Step", "Pause", "What happened"],
            (
                [
                    f"{datetime.fromtimestamp(mark.time, UTC):%Y-%m-%d %H:%M:%S}",
                    mark.step,
                    None if mark.pause_seconds is None else f"{mark.pause_seconds} s",
                    mark.message,
                ]
                for mark in marks[-MAX_ROWS:]
            ),
        )


def _spikes(job: Job, history: RunHistory, folder: Path | None) -> Iterator[str]:
    if not (steps := sorted(history.spikes)):
        return
    yield _element("h2", f"Spikes{f': the latest {MAX_ROWS}' if len(steps) > MAX_ROWS else ''}")
    yield _table(
        ["Step", "What stood out", "To look into it"],
        ([step, _what(history.spikes[step]), _replay_command(job, folder, step)] for step in steps[-MAX_ROWS:]),
    )


def _what(spike: Spike) -> str:
    return (
        f"{spike.of} not finite"
        if spike.value is None
        else f"{spike.of} {spike.value:.4g}, usually {spike.usual or 0:.4g}"
    )


def _replay_command(job: Job, folder: Path | None, step: int) -> str:
    if folder:
        return shlex.join(["virtualflow", "replay", str(folder), "--step", str(step)])
    if not ((checkpoint := job.spec.checkpoint) and job.metadata.creation_timestamp):
        return "The job has no spec.checkpoint, so it cannot be replayed."
    storage = storage_under(checkpoint.uri or f"MOUNT-OF-{checkpoint.claim_name}", job).folder
    return f"{shlex.join(['virtualflow', 'replay', storage, '--step', str(step)])} -- COMMAND"


def _summary(job: Job, history: RunHistory) -> Iterator[tuple[str, str]]:
    status = job.status
    yield "Progress", progress(job)
    if status.metrics:
        yield "Metrics", latest_metrics(job)
    if status.start_time and status.completion_time:
        yield (
            "Ran for",
            f"{duration(status.completion_time.timestamp() - status.start_time.timestamp())} since its last start",
        )
    if status.digest:
        yield "Digest", f"{status.digest}\nOf {DIGEST_MEANING}."
    for condition in notable_conditions(job):
        yield condition.type, condition.message or condition.reason
    if history.thinned:
        yield "History", "Thinned, as the job's status keeps it."


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[_element("th", title) for title in titles], *([_element("td", cell) for cell in row] for row in rows)]
    return "<table>" + "\n".join(f"<tr>{''.join(cells)}</tr>" for cells in lines) + "</table>"


def _element(tag: str, text: object) -> str:
    """Returns an element with the text escaped. All text reaches the page through here."""
    return f"<{tag}>{html.escape(printable('' if text is None else str(text)))}</{tag}>"
