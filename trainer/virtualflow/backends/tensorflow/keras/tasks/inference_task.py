"""One pass over the data that trains nothing, as a task of the elastic loop."""

from typing import Any

import keras

from virtualflow.backends.tensorflow.keras.callbacks.callback_list import Callbacks
from virtualflow.backends.tensorflow.keras.tasks.base_task import KerasTask
from virtualflow.backends.tensorflow.keras.tasks.step_loop import Step, StepLoop
from virtualflow.backends.tensorflow.keras.tracing.prediction import Predictions
from virtualflow.core import runtime
from virtualflow.core.codec import Tree
from virtualflow.core.data.source import Source
from virtualflow.core.progress import reportable
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group
from virtualflow_api.messages import Progress


class InferenceTask(KerasTask):
    """One `vf.evaluate`, whose `role` is "test", or one `vf.predict`, whose `role` is "predict"."""

    def __init__(
        self,
        role: str,
        model: keras.Model,
        source: Source,
        step: Step,
        callbacks: Callbacks,
        stream: Stream,
        virtual_nodes: int,
        limit: int | None,
    ) -> None:
        name = "evaluate" if role == "test" else role
        super().__init__(name, model, runtime.current().cursor_over({role: source}), callbacks, stream, virtual_nodes)
        self._loop = self.add(StepLoop(role, model, step, self.cursor, callbacks, stream, virtual_nodes, limit))
        self._period = "new"
        self.parts["position"] = self
        self.fingerprint["steps"] = str(limit)
        if isinstance(step, Predictions):
            self.parts["predictions"] = step

    def save(self) -> Tree:
        return {"stage": self._period, "error": self.error}

    def load(self, saved: Tree) -> None:
        self._period, self.error = saved["stage"], saved.get("error")

    @property
    def done(self) -> bool:
        return self._period == "done" or bool(self.error)

    @property
    def progress(self) -> Progress:
        metrics = {f"eval_{name}": value for name, value in self._loop.logs.items()}
        return Progress(metrics=reportable(metrics), examples_per_second=self.throughput.at(self._loop.examples))

    def missed_hooks(self) -> list[tuple[Any, ...]]:
        return [] if self._period == "new" else [(f"on_{self._loop.role}_begin", {})]

    def enter(self, group: Group) -> None:
        super().enter(group)
        if self._period == "new":
            self.callbacks.call(f"on_{self._loop.role}_begin", {})
            if self._loop.role == "test":
                self.model.reset_metrics()
            self._period = "running"
            self.note_set_up()

    def advance(self, group: Group) -> None:
        self.enter(group)
        if self._loop.advance(group):
            self._period = "done"

    def finish(self, group: Group) -> Tree:
        if self.error:
            return {"error": self.error, "data": self.cursor.save("end")}
        self.enter(group)
        self.check_state_can_travel()
        step = self._loop.step
        logs = {} if isinstance(step, Predictions) else self._loop.logs
        self.callbacks.call(f"on_{self._loop.role}_end", logs)
        output = step.pieces if isinstance(step, Predictions) else logs
        return {"output": output, "data": self.cursor.save("end")}
