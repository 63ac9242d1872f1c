"""Which model each call has changed. A model is known to all workers by the first call that changed it."""

import gc
import weakref

from virtualflow.core.protocol.journal import Journal


class TrainedModels:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._models: dict[int, weakref.ref[object]] = {}

    def first_call(self, model: object, index: int) -> int:
        """`index` is that of the call that is about to be made."""
        return next((call for call, known in self._models.items() if known() is model), index)

    def of(self, model: object | None, index: int) -> int | None:
        """Notes that this call changes the model. When a new one comes, it looks for those that the script has left."""
        if model is None:
            return None
        first = self.first_call(model, index)
        if first == index and self._models and not self._journal.has_finished(index):
            gc.collect()  # A model refers to itself.
            self._journal.note(released=[call for call, known in self._models.items() if known() is None])
            self._models = {call: known for call, known in self._models.items() if known() is not None}
        self._models[first] = weakref.ref(model)
        return first
