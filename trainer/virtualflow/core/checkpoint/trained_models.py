"""Which model each call has changed. A model is known to all workers by the first call that changed it."""

import gc
import weakref

from virtualflow.core.protocol.journal import Journal


class TrainedModels:
    """Notes in the journal which models the script has let go of, so that their states can leave the checkpoints."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._models: dict[int, weakref.ref[object]] = {}

    def first_call(self, model: object, index: int) -> int:
        """Returns the first call that changed this model, or else `index`, the call that is about to be made."""
        return next((call for call, known in self._models.items() if known() is model), index)

    def of(self, model: object | None, index: int) -> int | None:
        """Notes that call `index` changes the model, and returns the first call that did.

        When a new model comes, it also looks for models that the script no longer holds.
        """
        if model is None:
            return None
        first = self.first_call(model, index)
        if first == index and self._models and not self._journal.has_finished(index):
            gc.collect()  # A model is usually part of a reference cycle.
            self._journal.note(released=[call for call, known in self._models.items() if known() is None])
            self._models = {call: known for call, known in self._models.items() if known() is not None}
        self._models[first] = weakref.ref(model)
        return first
