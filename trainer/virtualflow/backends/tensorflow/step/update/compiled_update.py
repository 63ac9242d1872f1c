"""The function that applies a step's sums where XLA or a GPU is used."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.step.functions.function import Function, trace, trace_own
from virtualflow.backends.tensorflow.step.functions.xla import REFUSALS, Compiler, call_compiled, call_plainly
from virtualflow.backends.tensorflow.step.sums import Sums
from virtualflow.backends.tensorflow.step.update import row_updates
from virtualflow.core.summands import RepeatedRows, Rows


class CompiledUpdate:
    """The whole update as one XLA program. Only the sums of repeated rows are made before it, without XLA.

    A dry run would change the weights, so it is the first call that finds out whether XLA accepts it.
    """

    def __init__(
        self, apply: Callable[..., Any], specs: Sequence[Any], dense_rows: Sequence[int | None], compiler: Compiler
    ) -> None:
        """`dense_rows` holds, for each of the `Rows` that end `specs`, its table's length if `apply` takes it dense."""
        self._vectors = list(specs[: len(specs) - len(dense_rows)])
        self._tables = list(specs[len(self._vectors) :])
        self._dense_rows = dense_rows
        self._has_run = False
        self._variants: dict[tuple[int, ...], Function] = {}
        self.traced = trace(lambda *flat: apply(*self._nested(flat)), self._flat_specs())
        self._call = call_plainly if compiler.obstacle(self.traced) else call_compiled

    @property
    def compiled(self) -> bool:
        return self._call is call_compiled

    def __call__(self, *sums: tf.Tensor | Rows) -> list[tf.Tensor]:
        vectors = sums[: len(self._vectors)]
        tables: Sums = [
            row_updates.padded_to_a_power_of_two(rows) if length is None else rows  # type: ignore[arg-type]
            for rows, length in zip(sums[len(vectors) :], self._dense_rows, strict=True)
        ]
        # The program does not depend on the count of rows that are made dense.
        counts = [
            None if length else rows.indexes.shape[0] for rows, length in zip(tables, self._dense_rows, strict=True)
        ]
        if (key := tuple(count or 0 for count in counts)) not in self._variants:
            specs = [*self._vectors, *map(_with_rows, self._tables, counts)]
            self._variants[key] = Function(trace_own(self._apply, specs), pure=False)
        try:
            return self._variants[key](*vectors, *tables)
        except REFUSALS:
            if not self.compiled or self._has_run:
                raise
        finally:
            self._has_run = True
        self._call, self._variants = call_plainly, {}
        return self(*sums)

    def _apply(self, *sums: Any) -> Any:
        flat = list(sums[: len(self._vectors)])
        for rows, length in zip(sums[len(flat) :], self._dense_rows, strict=True):
            if length is None:
                flat += row_updates.totalled(rows, call_compiled(row_updates.first_places, rows.indexes))
            else:
                flat.append(tf.math.unsorted_segment_sum(rows.values, rows.indexes, length))
        return self._call(self.traced, *flat)

    def _flat_specs(self) -> list[tf.TensorSpec]:
        specs = list(self._vectors)
        for table, length in zip(self._tables, self._dense_rows, strict=True):
            specs += table if length is None else [_with_rows(table, length).values]
        return specs

    def _nested(self, flat: Sequence[tf.Tensor]) -> Sums:
        rest = iter(flat[len(self._vectors) :])
        tables = [RepeatedRows(next(rest), next(rest)) if length is None else next(rest) for length in self._dense_rows]
        return [*flat[: len(self._vectors)], *tables]


def _with_rows(table: Rows, count: int | None) -> Rows:
    return type(table)(*(tf.TensorSpec([count, *part.shape[1:]], part.dtype) for part in table))
