"""A `vf.epochs` call as the elastic loop sees it: its state, its fingerprint and its progress."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from virtualflow.backends.torch import numerics
from virtualflow.backends.torch.data.positions import Positions
from virtualflow.backends.torch.loop.position import Position, Trail
from virtualflow.backends.torch.loop.recording import Recording
from virtualflow.backends.torch.state import arrays
from virtualflow.backends.torch.state.attributes import Attributes
from virtualflow.backends.torch.state.digest import digest, note_optimizers
from virtualflow.backends.torch.state.inventory import Inventory, parameters_of, unpacked
from virtualflow.backends.torch.state.optimizers import Optimizers, Settings, named_state
from virtualflow.backends.torch.state.weights import Gradients, Weights, named_buffers
from virtualflow.core import codec, runtime
from virtualflow.core.checkpoint.weights import MODEL_PART
from virtualflow.core.codec import Frozen, Tree
from virtualflow.core.progress import ThroughputMeter, reportable
from virtualflow.core.protocol.fingerprint import STARTING_WEIGHTS
from virtualflow.core.state.for_statement import ForStatement
from virtualflow.core.state.script_variables import ScriptVariables, reach_of
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group, Part, StepRecord, Task
from virtualflow_api.messages import Progress

_ON_ARRIVAL = "variables", "settings"
"""These parts cannot be loaded before the script has come to the position, since its frames are not yet there."""


class _Kept:
    """A part that keeps what it is given, since the script may change it again on its way to the loaded position."""

    def __init__(self, name: str, part: Part, loaded: dict[str, Tree]) -> None:
        self._name, self._part, self._loaded = name, part, loaded

    @property
    def frozen(self) -> Mapping[str, Frozen]:
        return getattr(self._part, "frozen", {})

    def save(self) -> Tree:
        return self._loaded[self._name] if self._name in self._loaded else self._part.save()

    def load(self, saved: Tree) -> None:
        self._loaded[self._name] = saved
        if self._name not in _ON_ARRIVAL:
            self._part.load(saved)


class LoopTask(Task):
    """The state of one `vf.epochs` call. `Iterations` runs it."""

    script_parts = "position", "variables"

    def __init__(self, epochs: int, state: Sequence[Any], loop: ForStatement) -> None:
        job = runtime.current()
        state = unpacked([*state, *job.tracked])
        reach = reach_of(loop, state)
        self.epochs = epochs
        self.most_steps: int | None = None
        self.inventory = inventory = Inventory(state, reach)
        self.position, self.trail = Position(), Trail()
        self.data = Positions(Stream((job.seed, job.calls, "data")))
        self.variables = ScriptVariables(loop, reach, inventory.objects, inventory.held)
        self.weights = Weights(inventory)
        self.recording = Recording(inventory, self.weights)
        self.loaded: dict[str, Tree] = {}
        """The state that the core has loaded, until the script has come to its position."""
        self.caught: BaseException | None = None
        """The error that has left the loop, if it is the script's own."""
        self._attributes, self._settings = Attributes(inventory, reach), Settings(inventory)
        self._optimizers = Optimizers(inventory)
        self._own_parts: dict[str, Part] = {
            "position": self.position,
            "trail": self.trail,
            "data": self.data,
            MODEL_PART: self.weights,
            "gradients": Gradients(inventory.parameters),
            "optimizers": self._optimizers,
            "attributes": self._attributes,
            "variables": self.variables,
            "settings": self._settings,
        }
        self.parts = {name: _Kept(name, part, self.loaded) for name, part in self._own_parts.items()}
        # No later call takes this one's place in the journal, since the code between them may read any of the state.
        self.trained_model = self
        self.fingerprint = self._describe()
        self._throughput = ThroughputMeter()
        self._digest: str | None = None
        self._trained = [each for each in state if isinstance(each, torch.nn.Module | torch.optim.Optimizer)]
        note_optimizers(inventory.modules.values(), inventory.optimizers.values())

    def _describe(self) -> dict[str, str]:
        job, inventory = runtime.current(), self.inventory
        declared = {name: each for name, each in inventory.parameters.items() if name in inventory.declared}
        shapes = codec.checksum([[name, list(each.shape), str(each.dtype)] for name, each in declared.items()])
        fingerprint = {
            "call": "epochs",
            "epochs": str(self.epochs),
            "model": f"{sum(each.numel() for each in declared.values())} weights, structure {shapes[:12]}",
            "optimizer": ", ".join(type(each).__name__ for each in inventory.optimizers.values()),
            "virtual nodes": str(job.virtual_nodes),
            "seed": str(job.seed),
            "exact": str(job.exact),
        }
        fingerprint |= {f"settings of {name}": codec.checksum(its)[:12] for name, its in self._settings.first.items()}
        for name, loader in inventory.loaders.items() if job.worker else ():
            fingerprint |= {f"{name} {key}": value for key, value in getattr(loader, "fingerprint", {}).items()}
        if job.worker and not job.has_trained:
            # The script may have loaded them from a file. Random ones may differ with the numerics.
            checksums = list(map(arrays.checksum, declared.values()))
            fingerprint[f"{STARTING_WEIGHTS}, under {numerics.key()}"] = codec.checksum(checksums)[:16]
        return fingerprint

    def mark(self, epoch: int, passes: int) -> None:
        """Notes in the trail what the code sees that follows so many passes of an epoch."""
        if runtime.current().worker:
            self.trail.note((epoch, passes, 0), [self.variables.save_small(), self._optimizers.save_groups()])

    def rewind(self, epoch: int, passes: int) -> None:
        """Undoes `mark`. A worker that is further behind than the trail reaches gets the values of a later epoch."""
        marks = (self.trail.get((each, passes, 0)) for each in (epoch, self.position.epoch - 1, self.position.epoch))
        variables, groups = next(filter(None, marks), (None, {}))
        self.variables.rewind(variables, self.loaded["variables"])
        self._optimizers.load_groups(groups)

    def arrive(self, has_moved: bool) -> None:
        """Completes the loading. If the script `has_moved` since, all that its code has done meanwhile is undone."""
        loaded = dict(self.loaded)
        self.loaded.clear()
        for name, part in self._own_parts.items():
            if name in loaded and (has_moved or name in _ON_ARRIVAL) and not (name == "settings" and self.done):
                part.load(loaded[name])
        if "attributes" in loaded and not self.done:
            self._attributes.require(loaded["attributes"])

    @property
    def done(self) -> bool:
        return self.position.has_left or self.position.epoch >= self.epochs

    @property
    def epoch(self) -> int:
        return self.position.epoch

    @property
    def trains_next(self) -> bool:
        position = self.position
        return not position.is_exhausted if position.passes else position.top_trains

    @property
    def progress(self) -> Progress:
        position, total = self.position, None
        if position.steps_per_epoch:
            total = position.step_at_top + position.steps_per_epoch * (self.epochs - position.epoch)
        total = min(filter(None, (total, self.most_steps)), default=None)
        return Progress(
            step=position.step,
            total_steps=position.step if self.done else total and max(total, position.step),
            metrics=reportable(position.metrics),
            examples_per_second=self._throughput.at(position.examples),
            digest=self._digest,
            non_finite_step=position.non_finite_step,
        )

    def stop_for(self, error: Exception) -> bool:
        return error is self.caught

    def finish(self, group: Group) -> Tree:
        if self._trained and runtime.current().worker:
            self._digest = digest(*self._trained)
        return None

    @property
    def settings(self) -> dict[str, str]:
        return {name: value for name, value in self.fingerprint.items() if name != "exact"}

    def take_up(self, saved_fingerprint: Mapping[str, str]) -> list[str]:
        """The changes take effect in `arrive`, on every worker that is given this state."""
        return [f"the settings of {name}" for name in self._settings.changed_since(self.loaded["settings"])]

    def dry_run(self) -> None:
        for run in self.recording.dry_runs.values():
            run()

    @property
    def watched(self) -> Sequence[str]:
        return self.recording.watched

    def take_step_records(self) -> list[StepRecord]:
        return self.recording.take()

    def checksum(self) -> int:
        return int(self.state_checksum()[:11], 16)

    def variable_checksums(self) -> dict[str, str]:
        return dict(self._checksums())

    def observe(self) -> dict[str, str | None]:
        variables = {name: codec.checksum(flat) for name, flat in self.variables.observed().items()}
        trained = {f"the {'optimizer' if ' of ' in name else 'weight'} {name}": its for name, its in self._checksums()}
        return {**variables, **trained}

    def _checksums(self) -> Iterator[tuple[str, str]]:
        """Covers what must be equal on all workers. One tensor at a time is fetched from its device."""
        inventory = self.inventory
        modules = {name: each for name, each in inventory.modules.items() if name in inventory.declared}
        names = {id(each): name for name, each in inventory.parameters.items()}
        trained = {id(parameter) for each in inventory.optimizers.values() for parameter in parameters_of(each)}
        for name, parameter in inventory.parameters.items():
            if name in inventory.declared or id(parameter) in trained:
                yield name, arrays.checksum(parameter)
        yield from ((name, arrays.checksum(each)) for name, each in named_buffers(modules, persistent=True))
        for label, optimizer in inventory.optimizers.items():
            for parameter, key, value in named_state(optimizer):
                if isinstance(value, torch.Tensor):
                    yield f"{label}'s {key} of {names.get(id(parameter))}", arrays.checksum(value)
