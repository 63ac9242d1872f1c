"""Reads the table that says how fast each model trains on each type of GPU."""

import statistics
from collections.abc import Sequence

from virtualflow_cli.simulate.csv_table import TableError, key_of, read_table
from virtualflow_cli.simulate.trace import TraceJob

MIN_SPEED, MAX_SPEED = 1e-9, 1e12


class SpeedTable:
    """Models' speeds by type of GPU. Only the ratios within a row matter, and the methods raise `TableError`."""

    def __init__(self, data: bytes, types: Sequence[str]) -> None:
        self._types = types
        self._rows: list[tuple[str, object, list[float]]] = []
        columns = [key_of(type) for type in types]
        for cells, values in read_table(data, ["model", *columns], ["batch_size"], numeric=[*columns, "batch_size"]):
            if key_of(str(values["model"])) == "total":  # A spreadsheet often ends with a row of totals.
                continue
            speeds = [float(values[column]) for column in columns]
            for column, speed in zip(columns, speeds, strict=True):
                if not MIN_SPEED <= speed <= MAX_SPEED:
                    raise cells[column].error(f"{cells[column].text!r} is no speed. Give steps a second, above 0.")
            self._rows.append((key_of(str(values["model"])), values.get("batch_size"), speeds))
        if not self._rows:
            raise TableError("it has a header, but no speeds.")
        self.usual = self._mean([speeds for _, _, speeds in self._rows])

    def of(self, job: TraceJob) -> dict[str, float]:
        """Returns the job's speed on each type.

        A job that names no batch size gets the mean of its model's rows, and one that names no model the mean of all
        rows.
        """
        if job.model is None:
            return self.usual
        model = key_of(job.model)
        rows = [speeds for name, size, speeds in self._rows if name == model and size in (None, job.batch_size or size)]
        if not rows:
            size = f" at batch size {job.batch_size:g}" if job.batch_size else ""
            raise TableError(f"it has no row for the model {job.model!r}{size}, which job {job.name!r} names.")
        return self._mean(rows)

    def _mean(self, rows: list[list[float]]) -> dict[str, float]:
        """Returns each type's geometric mean speed, relative to the first type."""
        return {
            type: statistics.geometric_mean(row[index] / row[0] for row in rows)
            for index, type in enumerate(self._types)
        }
