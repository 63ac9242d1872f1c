"""Telling a learning rate that the script has changed from one that training has changed."""

import logging
import math
import re
from collections.abc import Iterable

import keras

from virtualflow.backends.tensorflow.internals.keras_optimizers import learning_rate_source
from virtualflow.core.codec import Tree

log = logging.getLogger(__name__)


def _rates_in(description: str) -> list[float]:
    return [float(number) for number in re.findall(r"[( ]learning_rate=([-+.e\d]+)[,)]", description)]


class LearningRates:
    """A part of a `fit`'s state, with the learning rates as they are now and as the script gave them to the call.

    It holds only rates that are numbers, and no schedules. Every finished call keeps it, so a worker that skips earlier
    calls gives a later one the same rates as the job did.
    """

    def __init__(self, optimizers: Iterable[keras.Optimizer]) -> None:
        sources = (learning_rate_source(getattr(each, "inner_optimizer", each)) for each in optimizers)
        self._variables = [source for source in sources if isinstance(source, keras.Variable)]
        self._given = self._values()
        self._saved: list[float] | None = None
        """The rates that the script had given to the call whose state was loaded."""

    def _values(self) -> list[float]:
        return [float(variable.numpy()) for variable in self._variables]

    def save(self) -> Tree:
        return {"given": self._saved or self._given, "values": self._values()}

    def load(self, saved: Tree) -> None:
        self._saved = list(saved["given"])
        for variable, value in zip(self._variables, saved["values"], strict=False):
            variable.assign(value)

    def apply_changes(self, description: str, saved_description: str) -> bool:
        """Puts each rate that the script has changed into effect, and returns whether there was any.

        The factor by which training had changed the old rate applies to the new one. Checkpoints before format 5 have
        the old rates only in the optimizers' description.
        """
        before = self._saved or (_rates_in(saved_description) if description != saved_description else self._given)
        self._saved, has_changed = None, False
        for variable, old, new, now in zip(self._variables, before, self._given, self._values(), strict=False):
            if not math.isclose(old, new, rel_tol=1e-6):
                variable.assign(new * now / old if old and not math.isclose(now, old, rel_tol=1e-6) else new)
                log.info(f"the script's learning rate is now {new:g}, so {variable.numpy():g} replaces {now:g}")
                has_changed = True
        return has_changed
