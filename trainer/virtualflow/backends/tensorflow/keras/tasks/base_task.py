"""What `fit`, `evaluate` and `predict` have in common as tasks of the elastic loop."""

import zlib
from collections.abc import Callable
from typing import Any, cast

import keras

from virtualflow.backends.tensorflow import numerics
from virtualflow.backends.tensorflow.keras.callbacks.callback_list import Callbacks
from virtualflow.backends.tensorflow.keras.state.export import Weights
from virtualflow.backends.tensorflow.keras.state.fingerprint import describe_model
from virtualflow.backends.tensorflow.keras.state.observation import observe
from virtualflow.backends.tensorflow.keras.tasks.step_loop import StepLoop
from virtualflow.backends.tensorflow.keras.tracing.stage_placement import stages_of
from virtualflow.backends.tensorflow.keras.variables import Checksum, Variables
from virtualflow.backends.tensorflow.step.node.effects import metric_variables
from virtualflow.backends.tensorflow.step.observer import StepObserver
from virtualflow.core import codec, runtime
from virtualflow.core.codec import Tree
from virtualflow.core.data.cursor import DataCursor
from virtualflow.core.data.source import Batch
from virtualflow.core.progress import ThroughputMeter, reportable
from virtualflow.core.protocol.fingerprint import STARTING_WEIGHTS
from virtualflow.core.script_state import script_randomness
from virtualflow.core.state.callback_errors import describe_error, rebuild_error
from virtualflow.core.state.global_generators import GlobalGenerators
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group, Part, Task

_OF_ROUNDING = "XLA for", "layers in each stage", "exact"
"""Entries of the fingerprint whose names start like this change only how results are rounded."""


class _DataObserver(StepObserver):
    """Notes the checksum of a loop's latest batch, for `virtualflow check`."""

    def __init__(self, seen: dict[str, str | None], name: str) -> None:
        self._seen, self._name = seen, name

    def on_batch(self, batch: Batch) -> None:
        self._seen[self._name] = str(batch.checksum())


class KerasTask(Task):
    """A `Task` on a Keras model. Subclasses add `advance`, `done`, `progress`, `finish` and `missed_hooks`."""

    script_parts: tuple[str, ...] = "callbacks", "tracked", "script_randomness"

    def __init__(
        self,
        name: str,
        model: keras.Model,
        cursor: DataCursor,
        callbacks: Callbacks,
        stream: Stream,
        virtual_nodes: int,
    ) -> None:
        self.model = model
        self.cursor = cursor
        self.callbacks = callbacks
        self.virtual_nodes = virtual_nodes
        self.loops: list[StepLoop] = []
        self.throughput = ThroughputMeter()
        self.error: Tree = None
        """The description of a callback's error that has ended the call. Subclasses save it with their position."""
        self._checksum: Checksum | None = None
        self._data_seen: dict[str, str | None] = {}
        self._tracked = runtime.current().tracked.part(callbacks.trained)
        self._objects = [] if runtime.current().busy else callbacks.states + self._tracked.states
        for label, state in callbacks.states + self._tracked.states:
            state.name = label
        self.weights = Weights(model)
        self.parts: dict[str, Part] = {
            "model": self.weights,
            "metrics": Variables("metrics", metric_variables(model)),
            "data": cursor,
            "callbacks": callbacks,
            "tracked": self._tracked,
            "script_randomness": script_randomness(),
            "call_randomness": GlobalGenerators(),
        }
        self.fingerprint: dict[str, str] = {
            "call": name,
            "model": describe_model(model),
            "data size": ", ".join(f"{role}: {source.size}" for role, source in cursor.sources.items()),
            "batch size": ", ".join(str(source.batch_size) for source in cursor.sources.values()),
            "virtual nodes": str(virtual_nodes),
            "layers in each stage": str(stages_of(model).sizes),
            "seed": str(stream.path[0]),
            "exact": str(runtime.current().exact),
        }
        for role, source in cursor.sources.items():
            self.fingerprint |= {f"{role} data's {part}": value for part, value in source.checksums.items()}
        if (job := runtime.current()).worker and not (job.busy or job.has_trained):
            # The script may have loaded them from a file. Random ones may differ with the numerics.
            checksums = Variables("weights", model.weights).checksums()
            self.fingerprint[f"{STARTING_WEIGHTS}, under {numerics.key()}"] = codec.checksum(checksums)[:16]

    def set_variables(self, **by_part: list[Any]) -> None:
        """Replaces the variables of the parts with these names."""
        for name, variables in by_part.items():
            cast(Variables, self.parts[name]).variables = variables
        self._checksum = None

    def add(self, loop: StepLoop) -> StepLoop:
        """Makes a loop over batches a part of the task's state, and returns it."""
        self.loops.append(loop)
        self.parts[f"{loop.role}_steps"] = loop
        if runtime.current().probe:
            loop.observer = _DataObserver(self._data_seen, f"the {loop.role} data")
        # Only workers with equal numerics share this name, and those must not differ in what they compile.
        self.fingerprint[f"XLA for {loop.role} under {numerics.key()}, by phase"] = str(loop.step.compiled)
        return loop

    @property
    def settings(self) -> dict[str, str]:
        return {name: value for name, value in self.fingerprint.items() if not name.startswith(_OF_ROUNDING)}

    @property
    def data_position(self) -> Tree:
        return self.cursor.save("iteration")

    def prepare(self, ahead: Callable[[], Tree]) -> None:
        for loop in self.loops:
            loop.warm_up(runtime.current().executor)
        self.cursor.catch_up(ahead)

    def dry_run(self) -> None:
        self.loops[0].dry_run()
        runtime.current().executor.finish()

    def checksum(self) -> int | None:
        logs = [reportable(loop.logs) for loop in self.loops]
        variables = (v for part in self.parts.values() if isinstance(part, Variables) for v in part.variables)
        self._checksum = self._checksum or Checksum(variables)
        return self._checksum() ^ zlib.crc32(repr(logs).encode())

    def begin(self, group: Group) -> None:
        """Lets a newcomer's callbacks set themselves up, then undoes what that did to the training state."""
        self.callbacks.follow(group)
        if hooks := self.missed_hooks():
            saved = {name: part.save() for name, part in self.parts.items()}
            for hook in hooks:
                self.callbacks.call(*hook)
            for name, part in self.parts.items():
                part.load(saved[name])
            for _, state in self._objects:
                state.require_all_placed()
            self.note_set_up()

    def observe(self) -> dict[str, str | None]:
        data = dict(self._data_seen)
        self._data_seen.clear()
        return data | observe(self.model, self.callbacks.stateful)

    def note_set_up(self) -> None:
        """Notes the objects that callbacks have made by now. They make those on every worker, so none need be sent."""
        for _, state in self._objects:
            state.set_baseline(self._tracked.ids)

    def check_state_can_travel(self) -> None:
        for _, state in self._objects:
            state.warn_if_stranded(runtime.current().warn)

    def enter(self, group: Group) -> None:
        """Starts each iteration. Subclasses run the call's first hooks here, unless the state says that they ran."""
        self.cursor.arrive()
        self.callbacks.follow(group)
        for _, state in self._objects:
            state.give_up_pending()

    def stop_for(self, error: Exception) -> bool:
        if error is self.callbacks.error:
            self.error = describe_error(error)
        return error is self.callbacks.error

    def missed_hooks(self) -> list[tuple[Any, ...]]:
        """Returns the hooks, with their arguments, that began the fit, epoch or test which a newcomer enters midway."""
        raise NotImplementedError

    def run(self) -> Tree:
        """Runs the task to its end and returns its result, or raises the error with which a callback has ended it."""
        result: Tree = {"data": None}
        try:
            with runtime.current().executor.through(len(stages_of(self.model))):
                result = runtime.current().run(self, self.virtual_nodes)
        finally:
            self.cursor.close(result["data"])
            self.callbacks.close()
        self.callbacks.make_placeholder_files(result.get("files", {}))
        if result.get("error"):
            raise rebuild_error(result["error"])
        return result
