"""What the checks have found, and the folder that it is written to."""

import json
import threading
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from virtualflow_cli.plain_text import one_line

Verdict = Literal["passed", "FAILED", "not run", "missed", "measured"]
"""A step time has `missed` its target, or is only `measured` where the target does not apply."""

MAX_LOG_BYTES = 256 << 10
"""This many bytes are kept from the end of each process's output."""


@dataclass(frozen=True)
class Row:
    """One line of the table."""

    check: str
    verdict: Verdict
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Machine:
    """What the checks run on."""

    device: str
    gpus: list[str]
    """The GPUs as CUDA_VISIBLE_DEVICES names them. All checks but NCCL's use only the first."""
    gigabytes: float
    """The first GPU's memory."""
    settings: dict[str, str]


class Results:
    """Writes table.md and results.json anew after each check, so that they are there however the command ends."""

    def __init__(self, folder: Path, machine: Machine, checks: Iterable[str]) -> None:
        self.rows = {check: Row(check, "not run", "the command ended before it") for check in checks}
        self._folder, self._machine = folder, machine
        self._lock = threading.Lock()
        self._write()

    def add(self, row: Row) -> None:
        with self._lock:
            self.rows[row.check] = row
            self._write()

    def keep_logs(self, topic: str, title: str, work: Path) -> None:
        """Appends every log under `work` to the topic's one file."""
        with self._lock, (self._folder / f"{topic}.log").open("ab") as file:
            for path in sorted(work.rglob("*.log")):
                file.write(f"\n===== {title}: {path.relative_to(work)} =====\n".encode())
                file.write(path.read_bytes()[-MAX_LOG_BYTES:])

    def table(self) -> str:
        """Returns the results as Markdown."""
        machine = self._machine
        head = f"These checks ran on {machine.device}."
        if not machine.gpus:
            head = "No GPU was found. These checks ran on the CPU at a small size, and show nothing about GPUs."
        settings = "; ".join(f"{name} {value}" for name, value in machine.settings.items() if value)
        cells = [(row.check, row.verdict, one_line(row.detail).replace("|", "\\|")) for row in self.rows.values()]
        width = max(len(check) for check, _, _ in cells)
        lines = [("Check", "Result", "Detail"), ("---", "---", "---"), *cells]
        return "\n".join([head, "", *(f"| {a:{width}} | {b:8} | {c} |" for a, b, c in lines), "", settings, ""])

    def _write(self) -> None:
        everything = {"machine": asdict(self._machine), "rows": list(map(asdict, self.rows.values()))}
        (self._folder / "table.md").write_text(self.table(), encoding="utf-8")
        (self._folder / "results.json").write_text(json.dumps(everything, indent=2))
