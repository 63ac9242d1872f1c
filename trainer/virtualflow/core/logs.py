"""The `virtualflow` logger's output: plain lines, or with VIRTUALFLOW_LOG_FORMAT=json one object a line."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import Any

from virtualflow_api.messages import LOG_FORMAT_VARIABLE


def is_json() -> bool:
    return os.environ.get(LOG_FORMAT_VARIABLE) == "json"


def json_line(level: str, message: str, **fields: Any) -> str:
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": level, "message": message, **fields})


def install() -> None:
    """Sends the logger's records to standard error. A script can change its level and handlers afterwards."""
    logger = logging.getLogger("virtualflow")
    logger.setLevel(logger.level or logging.INFO)
    logger.addHandler(_StandardError())
    logger.propagate = False  # Some libraries give the root logger a handler, which would repeat each line.


class _StandardError(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, since scripts and notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        line = json_line(record.levelname, message) if is_json() else f"virtualflow: {prefix}{message}"
        print(f"{line}\n", end="", file=sys.stderr, flush=True)  # In one write, so that no reader sees half of it.
