"""What a trainer keeps besides its model, optimizer and scheduler, in the form in which it reaches a newcomer."""

import copy
import os
from typing import Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from virtualflow.backends.torch.internals.trainer import TrainerParts
from virtualflow.core import runtime
from virtualflow.core.internals.attributes import restore_attribute

_OF_WORKER = {"best_model_checkpoint", "stateful_callbacks"}


class ElasticState(transformers.TrainerState):
    """A `TrainerState` that tells a callback whether this worker is the chief now, since that can change."""

    @property
    def is_world_process_zero(self) -> bool:
        return bool(runtime.is_chief())

    @is_world_process_zero.setter
    def is_world_process_zero(self, value: bool) -> None:
        pass


class Progress:
    """The trainer's state, its control flags, its totals for the logs, and the weights of its best checkpoint.

    Those weights are kept here, because another worker may have written their file, on a disk of its own.
    """

    def __init__(self, trainer: TrainerParts) -> None:
        self._trainer = trainer
        self._first = copy.deepcopy(self._state())
        self.micro_batches = 0
        """How many micro-batches of this epoch are done."""
        self.norm: Any = None
        self.rate: float | None = None
        """The gradient norm and the learning rate of this epoch's last step."""
        self.best_step: int | None = None
        self.best_weights: dict[str, torch.Tensor] = {}

    def begin_epoch(self) -> None:
        self.micro_batches, self.norm, self.rate = 0, None, None

    def note_checkpoint(self) -> None:
        """Keeps the weights if the checkpoint that is now being written is the best."""
        trainer = self._trainer
        if trainer.state.best_global_step != trainer.state.global_step:
            return
        self._set_best_step(trainer.state.global_step)
        if trainer.args.load_best_model_at_end:
            self.best_weights = {name: each.detach().to("cpu", copy=True) for name, each in self._changing().items()}

    def load_best_weights(self) -> None:
        with torch.no_grad():
            for name, tensor in self._changing().items():
                tensor.copy_(self.best_weights.get(name, tensor))

    def state_dict(self) -> dict[str, Any]:
        # What training has not changed is left out, so that a resumed script's own max_steps and the like apply.
        changed = {name: value for name, value in self._state().items() if value != self._first.get(name)}
        return {
            "state": copy.deepcopy(changed),
            "control": dict(vars(self._trainer.control)),
            "counters": self._trainer.counters(),
            "epoch": (self.micro_batches, None if self.norm is None else float(self.norm), self.rate),
            "best_step": self.best_step,
            "best_weights": self.best_weights,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        for name, value in copy.deepcopy(self._first | saved["state"]).items():
            restore_attribute(trainer.state, name, value)
        for name, value in saved["control"].items():
            restore_attribute(trainer.control, name, value)
        trainer.set_counters(saved["counters"])
        self.micro_batches, self.norm, self.rate = saved["epoch"]
        self._set_best_step(saved["best_step"])
        self.best_weights = dict(saved["best_weights"])

    def _state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._trainer.state).items() if name not in _OF_WORKER}

    def _set_best_step(self, step: int | None) -> None:
        self.best_step = step
        folder = os.path.join(self._trainer.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")
        self._trainer.state.best_model_checkpoint = None if step is None else folder

    def _changing(self) -> dict[str, torch.Tensor]:
        """Returns the buffers, and the parameters that are trained or could be, once a callback unfreezes them."""
        model, optimizer = self._trainer.model, self._trainer.optimizer
        optimized = {id(each) for group in optimizer.param_groups for each in group["params"]}
        trained = {name: each for name, each in model.named_parameters() if id(each) in optimized}
        saved = model.state_dict().keys()
        return trained | {name: each for name, each in model.named_buffers() if name in saved}
