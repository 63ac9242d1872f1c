"""The private parts of `transformers.Trainer`, under names of our own.

This assumes the methods and attributes of transformers 5.27. `train` calls `_inner_training_loop`, which we replace,
and the rest are the pieces of which that loop consists.
"""

import contextlib
import inspect
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

_COUNTERS = "_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos"


def use_one_gpu(args: transformers.TrainingArguments) -> None:
    """Keeps the trainer from wrapping the model in `DataParallel`. It assumes that `n_gpu` returns `_n_gpu`."""
    args._n_gpu = min(args.n_gpu, 1)


class TrainerParts(transformers.Trainer):
    """A trainer whose subclass supplies the loop, the writing of a checkpoint, and the loading of the best model."""

    def run_training(self, ignore_keys_for_eval: list[str] | None) -> Any:
        raise NotImplementedError

    def on_checkpoint(self) -> None:
        raise NotImplementedError

    def on_best_model(self) -> None:
        raise NotImplementedError

    def _inner_training_loop(self, *arguments: Any, ignore_keys_for_eval: list[str] | None = None, **_: Any) -> Any:
        return self.run_training(ignore_keys_for_eval)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        self.on_checkpoint()

    def _load_best_model(self) -> None:
        self.on_best_model()

    def write_checkpoint(self) -> None:
        super()._save_checkpoint(self.model_wrapped, None)

    def set_up_training(self, loader: Any, max_steps: int, steps_per_epoch: int, epochs: int) -> torch.nn.Module:
        """Makes the state, the optimizer and the scheduler. Returns the model, wrapped for autocast or compiling."""
        self._init_training_state(max_steps, steps_per_epoch, epochs, None, None)
        model, _ = self._prepare_for_training(max_steps, loader, None)
        self._initial_num_input_tokens_seen = self._initial_global_step = self._globalstep_last_logged = 0
        self._tr_loss, self._total_loss_scalar = torch.tensor(0.0, device=self.args.device), 0.0
        self._started = time.time()
        self.accelerator.gradient_state._set_sync_gradients(True)
        return model

    def prepare_for_evaluation(self) -> None:
        """Wraps the model's `forward` for autocast, if training has not done that."""
        if not self.accelerator._models:
            self.model_wrapped = self.accelerator.prepare_model(self.model, evaluation_mode=True)

    def counters(self) -> dict[str, Any]:
        """Returns the running totals from which the logs are made."""
        return {name: getattr(self, name) for name in _COUNTERS} | {"_tr_loss": self._tr_loss.item()}

    def set_counters(self, counters: dict[str, Any]) -> None:
        self.__dict__.update(counters | {"_tr_loss": torch.tensor(counters["_tr_loss"], device=self.args.device)})

    def on_device(self, inputs: Any) -> Any:
        return self._prepare_inputs(inputs)

    def count_items(self, micro_batches: list[Any]) -> Any:
        """Returns the `num_items_in_batch` of a step."""
        return self._get_num_items_in_batch(micro_batches, self.args.device)

    def count_inputs(self, inputs: Any) -> None:
        self.current_flos += float(self.floating_point_ops(inputs))
        self._track_num_input_tokens(inputs)

    def count_loss(self, loss: torch.Tensor) -> None:
        total = self._tr_loss
        if self.args.logging_nan_inf_filter:
            mean = total / (1 + self.state.global_step - self._globalstep_last_logged)
            loss = torch.where(loss.isfinite(), loss, mean)
        total += loss

    def clip_gradients(self, model: torch.nn.Module) -> Any:
        """Returns the gradients' norm from before."""
        return self._get_grad_norm(model, self._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None)

    def learning_rate(self) -> float:
        return float(self._get_learning_rate())

    def log_save_evaluate(self, epoch: int, norm: Any, rate: float | None, ignore_keys: list[str] | None) -> None:
        """Does what the callbacks have asked for."""
        model = self.model_wrapped
        self._maybe_log_save_evaluate(self._tr_loss, norm, model, None, epoch, ignore_keys, self._started, rate)

    def evaluate_on_start(self, ignore_keys: list[str] | None) -> None:
        self._evaluate(None, ignore_keys, skip_scheduler=True)

    def end_training(self, samples: int, may_delete: bool) -> Any:
        """Logs the totals, loads the best model, and returns a `TrainOutput`.

        It assumes that checkpoints are deleted here only if `save_total_limit` is 1.
        """
        with contextlib.nullcontext() if may_delete else _without_limit(self.args):
            return self._finalize_training(None, samples, self._started)


@contextlib.contextmanager
def _without_limit(args: transformers.TrainingArguments) -> Iterator[None]:
    limit, args.save_total_limit = args.save_total_limit, None
    try:
        yield
    finally:
        args.save_total_limit = limit


def attribute_names(*kinds: type) -> set[str]:
    """Returns every name that the methods of these classes use, and so all the attributes that they may set."""
    methods = (inspect.unwrap(each) for kind in kinds for each in vars(kind).values() if inspect.isfunction(each))
    return {name for method in methods for name in method.__code__.co_names}
