"""`vf.Trainer`."""

import functools
import os
from typing import Any

import torch
import transformers
from transformers.optimization import GreedyLR
from transformers.trainer_utils import EvalLoopOutput

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.huggingface import callbacks, loaders
from virtualflow.backends.torch.huggingface.arguments import RESUMING, refuse_unsupported
from virtualflow.backends.torch.huggingface.evaluation import Evaluation
from virtualflow.backends.torch.huggingface.state import ElasticState, Progress
from virtualflow.backends.torch.internals.trainer import TrainerParts, attribute_names, use_one_gpu
from virtualflow.backends.torch.loop import current
from virtualflow.backends.torch.loop.backward import backward
from virtualflow.backends.torch.loop.epochs import epochs
from virtualflow.core import folders, runtime
from virtualflow.core.arguments import agreed
from virtualflow.core.errors import FatalError
from virtualflow.core.state import savers

_STEPPED_BY_METRICS = torch.optim.lr_scheduler.ReduceLROnPlateau, GreedyLR


class Trainer(TrainerParts):
    """`transformers.Trainer`, elastic, with the same arguments and `virtual_nodes`.

    The global batch is `per_device_train_batch_size` times `gradient_accumulation_steps`, as on one device, whatever
    the number of workers. `virtual_nodes` defaults to the job's, and outside a job to 1. Callbacks run on every worker,
    and their attributes reach a newcomer. Only the chief writes files, so pass `output_dir=vf.output_dir()`.
    """

    state: transformers.TrainerState
    control: transformers.TrainerControl

    def __init__(
        self,
        model: Any = None,
        args: transformers.TrainingArguments | None = None,
        *arguments: Any,
        virtual_nodes: int | None = None,
        **options: Any,
    ) -> None:
        job = runtime.current()
        self.virtual_nodes = agreed("virtual_nodes", virtual_nodes, "virtualNodes", job.virtual_nodes) or 1
        args = args or transformers.TrainingArguments(output_dir=str(folders.output_dir()))
        refuse_unsupported(args)
        use_one_gpu(args)
        super().__init__(model, args, *arguments, **options)
        self._adapt_to_job()

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, **options: Any) -> Any:
        """Trains like `transformers.Trainer.train`. A job resumes by itself, so `resume_from_checkpoint` is refused."""
        if resume_from_checkpoint:
            raise FatalError(RESUMING)
        if trial is not None:
            raise FatalError(
                "vf.Trainer cannot run hyperparameter_search. Make a new trainer for each trial in a loop."
            )
        return super().train(**options)

    def run_training(self, ignore_keys_for_eval: list[str] | None) -> Any:
        args, handler, plain = self.args, self.callback_handler, self.get_train_dataloader()
        count, per_epoch, _, samples, size, micro_batches, max_steps = self.set_initial_training_values(args, plain)
        name = "per_device_train_batch_size * gradient_accumulation_steps"
        agreed(name, size, "globalBatchSize", runtime.current().global_batch_size)
        # A subclass's own step expects one micro-batch at a time.
        has_own_step = type(self).training_step is not Trainer.training_step
        steps = loaders.StepLoader(plain, args, self.virtual_nodes, has_own_step)
        model = self.set_up_training(plain, max_steps, per_epoch, count)
        self._adapt_to_job()
        self._progress = Progress(self)
        model.zero_grad()
        self.control = handler.on_train_begin(args, self.state, self.control)
        if args.eval_on_start:
            self.evaluate_on_start(ignore_keys_for_eval)
        state = [self.model, self.optimizer, self.lr_scheduler, self.accelerator.scaler, self._progress, self]
        state += filter(callbacks.has_state, handler.callbacks)
        # Through these the loop finds the data for its fingerprint, and the variables that the metrics change.
        state.append({"train_dataset": steps.loader, "compute_metrics": self.compute_metrics})
        for epoch in epochs(min(count, max_steps), [each for each in state if each is not None]):
            current.training().expect_steps(max_steps)
            steps.set_epoch(epoch)
            self._progress.begin_epoch()
            self.control = handler.on_epoch_begin(args, self.state, self.control)
            for batch in steps.loader:
                if rounds := steps.rounds(batch):
                    self._step(model, batch, rounds)
                    self.state.epoch = epoch + self._progress.micro_batches / micro_batches
                    self.control = handler.on_step_end(args, self.state, self.control)
                    self.log_save_evaluate(epoch, self._progress.norm, self._progress.rate, ignore_keys_for_eval)
                if self.control.should_epoch_stop or self.control.should_training_stop:
                    break
            if current.training().is_seeking:  # This worker has been given the state of a later epoch.
                continue
            self.control.should_training_stop |= not self._progress.micro_batches
            self.control = handler.on_epoch_end(args, self.state, self.control)
            self.log_save_evaluate(epoch, self._progress.norm, self._progress.rate, ignore_keys_for_eval)
            if self.control.should_training_stop or epoch == count - 1:
                self.on_best_model()  # Within the loop, so that the job's digest and `export` have those weights.
                break
        best = self.state.best_model_checkpoint
        return self.end_training(samples, may_delete=bool(runtime.is_chief() and best and os.path.isdir(best)))

    def _step(self, model: torch.nn.Module, batch: Batch, rounds: list[tuple[Batch, int]]) -> None:
        args, handler, progress = self.args, self.callback_handler, self._progress
        micro_batches = [each.value for each in batch.micro_batches()]
        items = self.count_items(micro_batches)
        self.current_gradient_accumulation_steps = len(micro_batches)
        self.control = handler.on_step_begin(args, self.state, self.control)
        done = 0
        for inputs, count in rounds:
            self.count_loss(self.training_step(model, inputs, items))
            for each in micro_batches[done : done + count]:
                self.count_inputs(each)
                if (done := done + 1) < len(micro_batches):
                    self.control = handler.on_substep_end(args, self.state, self.control)
        progress.norm = self.clip_gradients(model)
        self.control = handler.on_pre_optimizer_step(args, self.state, self.control)
        self.optimizer.step()
        self.control = handler.on_optimizer_step(args, self.state, self.control)
        progress.rate = self.learning_rate()
        if not (self.accelerator.optimizer_step_was_skipped or isinstance(self.lr_scheduler, _STEPPED_BY_METRICS)):
            self.lr_scheduler.step()
        model.zero_grad()
        self.state.global_step += 1
        progress.micro_batches += len(micro_batches)

    def training_step(self, model: torch.nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> torch.Tensor:
        """Adds the gradient of `compute_loss` with `vf.backward`, and returns the loss. `inputs` is a global batch."""
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        if (is_scaled := getattr(self, "loss_is_scaled_for_ga", None)) is None:
            is_scaled = (self.model_accepts_loss_kwargs and num_items_in_batch is not None) or self.compute_loss_func
        share = 1 if is_scaled else self.current_gradient_accumulation_steps
        loss_of = functools.partial(self._loss, model, num_items_in_batch, share)
        return backward(loss_of, inputs, self.accelerator.scaler)

    def _loss(self, model: torch.nn.Module, items: Any, share: int, inputs: Any) -> torch.Tensor:
        with self.compute_loss_context_manager():
            return self.compute_loss(model, self.on_device(inputs), num_items_in_batch=items) / share

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Shares the batches among the workers. Every worker gets the whole result."""
        args = self.args
        if not self.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
            self.model.to(args.device, torch.float16 if args.fp16_full_eval else torch.bfloat16)
        self.callback_handler.eval_dataloader = dataloader
        loss_only = args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        self.prepare_for_evaluation()
        self.model.eval()
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        settings = self.virtual_nodes, loss_only, description == "Prediction", ignore_keys, metric_key_prefix
        return Evaluation(self, loaders.for_evaluation(dataloader), *settings).run()

    def on_checkpoint(self) -> None:
        self.store_flos()
        self._progress.note_checkpoint()
        if runtime.is_chief():
            self.write_checkpoint()

    def on_best_model(self) -> None:
        self._progress.load_best_weights()

    def save_model(self, *arguments: Any, **options: Any) -> None:
        """Saves the model if this worker is the chief."""
        if runtime.is_chief():
            super().save_model(*arguments, **options)

    def is_world_process_zero(self) -> bool:
        """Returns whether this worker is the chief."""
        return bool(runtime.is_chief())

    def _adapt_to_job(self) -> None:
        if runtime.is_in_job():
            self.state = ElasticState(**vars(self.state))
            self.callback_handler.callbacks[:] = map(callbacks.for_job, self.callback_handler.callbacks)


# The attributes that a subclass adds are training state, as a callback's are. The trainer's own travel in `Progress`.
savers.register(
    [],
    callbacks={
        transformers.TrainerCallback: set(),
        Trainer: attribute_names(transformers.Trainer, TrainerParts, Trainer),
    },
    packages=["transformers", "accelerate", "peft", "evaluate"],
)
