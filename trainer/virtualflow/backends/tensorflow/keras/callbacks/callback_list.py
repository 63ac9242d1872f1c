"""A call's callbacks. They run on every worker, and their state is part of the training state."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from virtualflow.backends.tensorflow.internals.tuner import trial_file
from virtualflow.backends.tensorflow.keras.callbacks.chief_only import CHIEF_ONLY, OnChief
from virtualflow.backends.tensorflow.keras.callbacks.display import Lines, display
from virtualflow.backends.tensorflow.keras.callbacks.saved_files import LoggedRows, SavedModels, files
from virtualflow.backends.tensorflow.keras.variables import optimizers_of
from virtualflow.core import runtime
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.state.carried_state import CarriedState
from virtualflow.core.task import Group


def trained_variables(model: keras.Model) -> set[int]:
    """Returns the ids of the variables that travel with the model, and so not with a callback that holds them."""
    slots = [variable for optimizer in optimizers_of(model) for variable in optimizer.variables]
    return {*map(id, (*model.variables, *slots, *(v for metric in model.metrics for v in metric.variables)))}


def _watches_steps(callback: keras.callbacks.Callback) -> bool:
    hooks = (f"on_{span}_{edge}" for span in ("batch", "train_batch") for edge in ("begin", "end"))
    return type(callback) not in (keras.callbacks.ProgbarLogger, Lines) and any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(keras.callbacks.Callback, hook)
        for hook in hooks
    )


def _warn_unless_backed_up() -> None:
    """A job's checkpoints do the work of `BackupAndRestore`, and restore far more than it would."""
    job = runtime.current()
    if not (job.worker and job.worker.config.storage):
        job.warn(
            "NoBackup",
            "BackupAndRestore does nothing in vf.fit, and this run keeps no checkpoints. Start it with "
            "`virtualflow run`, or give its job a spec.checkpoint.",
        )


class Callbacks:
    """The callbacks of one call. This calls their hooks, and is the part of the training state that holds theirs."""

    def __init__(self, given: Any, model: keras.Model, verbose: int | str, history: bool, **params: Any) -> None:
        given = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else given
        given = [callback for callback in keras.tree.flatten(given) if callback is not None]
        if history:
            histories = [callback for callback in given if isinstance(callback, keras.callbacks.History)]
            self.history = model.history = histories[-1] if histories else keras.callbacks.History()
            given += [] if histories else [self.history]
        if not any(isinstance(callback, keras.callbacks.ProgbarLogger) for callback in given):
            given += display(verbose)
        self._batches = {"train": 0, "test": 0}
        self.after_hook: Callable[[], None] = lambda: None
        self.error: Exception | None = None
        """The error that a callback has raised on this worker. A `FatalError` of VirtualFlow's does not count."""
        self.trained = trained_variables(model)
        self.states: list[tuple[str, CarriedState]] = []
        """The state of each callback, with the name of its class."""
        self.stateful: list[keras.callbacks.Callback] = []
        self._on_chief: list[OnChief] = []
        self._writers: list[SavedModels | LoggedRows] = []
        self._trial_files: list[Path] = list(filter(None, map(trial_file, given))) if runtime.is_in_job() else []
        """KerasTuner's weights files. Each worker has them on a disk of its own, so a newcomer must be sent them."""
        self.watch_steps = any(map(_watches_steps, given))
        """Whether any callback must see the model before or after each training step."""
        self._all = [self._adopt(callback, model, {"verbose": verbose, **params}) for callback in given]

    def _adopt(self, callback: keras.callbacks.Callback, model: keras.Model, params: dict[str, Any]) -> Any:
        """Sets a callback up, and returns the function that runs one of its hooks."""
        if any(kind.__name__ == "OrbaxCheckpoint" for kind in type(callback).__mro__):
            raise FatalError("OrbaxCheckpoint would fight the job's own checkpoints. Use spec.checkpoint instead.")
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            _warn_unless_backed_up()
            return lambda hook, *arguments: None
        callback.set_params(params)
        if isinstance(callback, CHIEF_ONLY):
            self._on_chief.append(OnChief(callback, model, self._batches))
            return self._on_chief[-1].call
        callback.set_model(model)
        if not isinstance(callback, keras.callbacks.ProgbarLogger) and type(callback).__module__ != display.__module__:
            self.states.append((type(callback).__name__, CarriedState.of(callback, self.trained)))
            self.stateful.append(callback)
        for kind, writer in ((keras.callbacks.ModelCheckpoint, SavedModels), (keras.callbacks.CSVLogger, LoggedRows)):
            if isinstance(callback, kind):
                self._writers.append(writer(callback, model))
                return self._writers[-1].call
        return lambda hook, *arguments: getattr(callback, hook)(*arguments)

    def follow(self, group: Group) -> None:
        """Notes whether this worker is the chief. It is called before each iteration, since the chief can change."""
        chief = group.rank == group.chief_rank
        for callback in self._on_chief:
            callback.follow(chief)

    def call(self, hook: str, *arguments: Any) -> None:
        try:
            for call in self._all:
                call(hook, *arguments)
        except Exception as error:
            self.error = None if isinstance(error, FatalError) else error
            raise
        finally:
            self.after_hook()
        if hook in ("on_train_batch_begin", "on_test_batch_begin"):
            self._batches[hook.split("_")[1]] += 1

    def close(self) -> None:
        """Drops the references to the call, which would keep copies of its state alive."""
        self.error, self.after_hook = None, lambda: None

    def pass_steps(self, count: int, last: int, logs: dict[str, Any]) -> None:
        """Accounts for training steps that have run without hooks. A progress display hears of the last one."""
        self._batches["train"] += count
        self.call("on_train_batch_end", last, logs)

    @property
    def overwrite_models(self) -> bool:
        """Whether any callback saves the model over a file of an earlier call."""
        return any(isinstance(writer, SavedModels) and writer.overwrites for writer in self._writers)

    def start_files(self) -> None:
        for writer in self._writers:
            if isinstance(writer, LoggedRows):
                writer.start()

    def place_files(self) -> dict[str, str]:
        """Makes sure that this worker can open each callback's latest file, and returns their names."""
        keys = [writer.key for writer in self._writers]
        files().place(keys)
        return files().names(keys)

    def make_placeholder_files(self, names: dict[str, str]) -> None:
        """Gives the script a file under each of these names, on a worker that has skipped the call."""
        for writer in self._writers:
            if writer.key in names:
                files().make_placeholder(writer.key, names[writer.key], writer.contents)

    def save(self) -> Tree:
        states = [{"class": name, "attributes": state.save()} for name, state in self.states]
        trial_files = [path.read_bytes() if path.exists() else None for path in self._trial_files]
        return {"states": states, "batches": dict(self._batches), "trial_files": trial_files}

    def load(self, saved: Tree) -> None:
        self._batches.update(saved["batches"])
        for path, data in zip(self._trial_files, saved.get("trial_files", []), strict=False):
            if data is not None:
                path.write_bytes(data)
        # Callbacks are matched by class and not by place, since a script may give only its chief some callback.
        waiting = list(saved["states"])
        for name, state in self.states:
            for index, entry in enumerate(waiting):
                if entry["class"] == name:
                    state.load(waiting.pop(index)["attributes"])
                    break
