"""A trainer's evaluation. Each batch goes whole to one virtual node, and every worker gets all their outputs."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from virtualflow.backends.torch.data import packing
from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.data.loader import DataLoader
from virtualflow.backends.torch.data.nesting import copy_of_leaf, mapped
from virtualflow.backends.torch.internals.trainer import TrainerParts
from virtualflow.backends.torch.loop import current
from virtualflow.backends.torch.step.nodes import NodeContext
from virtualflow.core import runtime
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError, data_mismatch
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group, Task
from virtualflow_api.messages import Progress

_KINDS = "losses", "predictions", "label_ids", "inputs"


@dataclass(frozen=True)
class Evaluation:
    """One pass over a loader, with the metrics of `transformers.Trainer.evaluation_loop`."""

    trainer: TrainerParts
    loader: DataLoader
    virtual_nodes: int
    loss_only: bool
    is_prediction: bool
    ignore_keys: list[str] | None
    prefix: str

    def run(self) -> EvalLoopOutput:
        """Runs within the training loop's iteration if there is one, and otherwise as a `vf` call of its own."""
        job = runtime.current()
        if job.busy:
            return EvalLoopOutput(*self._summary(self._outputs(current.group_for(self.virtual_nodes))))
        # Its result is the outputs, so that a worker that skips the call still runs the script's metrics and callbacks.
        # With `batch_eval_metrics` they may be too large to keep.
        is_streamed = self.trainer.args.batch_eval_metrics
        task = _Once({"call": "evaluate", "prefix": self.prefix} | _named(self.loader.fingerprint))
        with job.open(task, self.virtual_nodes) as call:
            for group in call:
                task.result, task.has_run = (self._summary if is_streamed else list)(self._outputs(group)), True
        return EvalLoopOutput(*(call.result if is_streamed else self._summary(call.result)))

    def _summary(self, batches: Iterable[Tree]) -> tuple[Any, Any, dict[str, Any], int]:
        trainer, args = self.trainer, self.trainer.args
        found = {kind: EvalLoopContainer(args.eval_do_concat_batches, padding_index=-100) for kind in _KINDS}
        metrics, rows = {}, 0
        for packed, is_last in _with_last(batches):
            [outputs] = packing.unpack(packed)
            rows += outputs.pop("rows")
            trainer.control = trainer.callback_handler.on_prediction_step(args, trainer.state, trainer.control)
            if args.batch_eval_metrics:
                metrics = self._metrics(outputs, compute_result=is_last)
            for kind, value in outputs.items():
                if value is not None and (kind == "losses" or self.is_prediction or not args.batch_eval_metrics):
                    found[kind].add(value)
        arrays = {kind: each.get_arrays() for kind, each in found.items()}
        metrics = denumpify_detensorize(metrics if args.batch_eval_metrics else self._metrics(arrays))
        if arrays["losses"] is not None:
            losses = np.concatenate(arrays["losses"]) if isinstance(arrays["losses"], list) else arrays["losses"]
            is_kept = np.isfinite(losses)
            losses = losses[is_kept] if args.logging_nan_inf_filter and is_kept.any() else losses
            metrics[f"{self.prefix}_loss"] = losses.mean().item()
        start = f"{self.prefix}_"
        metrics = {name if name.startswith(start) else start + name: value for name, value in metrics.items()}
        return arrays["predictions"], arrays["label_ids"], metrics, rows

    def _metrics(self, outputs: Mapping[str, Any], **options: Any) -> Any:
        trainer = self.trainer
        if not trainer.compute_metrics or outputs["predictions"] is None or outputs["label_ids"] is None:
            return {}
        losses = outputs["losses"] if "loss" in trainer.args.include_for_metrics else None
        return trainer.compute_metrics(EvalPrediction(**{**outputs, "losses": losses}), **options) or {}

    def _outputs(self, group: Group) -> Iterator[Tree]:
        """Yields each batch's packed outputs, in the loader's order."""
        trainer, width = self.trainer, self.virtual_nodes
        stream = Stream((runtime.current().seed, "evaluation", trainer.state.global_step))
        batches = self.loader.whole_batches(stream, lambda index: index % width in group.nodes)
        for start in itertools.count(0, width):
            if not (some := list(itertools.islice(batches, width))):
                return

            def compute(node: int, some: list[Batch] = some, start: int = start) -> Tree:
                return self._predict(some[node], stream, start + node) if node < len(some) else None

            for batch, (agreement, packed) in zip(some, group.gather(compute), strict=False):
                if agreement != batch.agreement:
                    raise data_mismatch("evaluation data differ")
                yield packed

    def _predict(self, batch: Batch, stream: Stream, index: int) -> Tree:
        trainer = self.trainer
        [collated] = batch.micro_batches()
        inputs = mapped(copy_of_leaf, collated.value)
        with NodeContext(stream) as context:
            context.seed(index, has_whole_batch=True)
            loss, logits, labels = trainer.prediction_step(trainer.model, inputs, self.loss_only, self.ignore_keys)
            if logits is not None and trainer.preprocess_logits_for_metrics:
                logits = trainer.preprocess_logits_for_metrics(logits, labels)
        has_inputs = "inputs" in trainer.args.include_for_metrics
        main = collated.value[getattr(trainer.model, "main_input_name", "input_ids")] if has_inputs else None
        values = None if loss is None else loss.repeat(collated.rows), logits, labels, main
        outputs = mapped(_on_host, dict(zip(_KINDS, values, strict=True))) | {"rows": collated.rows}
        if (packed := packing.pack([outputs])) is None:
            raise FatalError(
                "The model's outputs hold an object that cannot be sent to other workers, such as a cache. Name it in "
                "ignore_keys, or keep only tensors with preprocess_logits_for_metrics."
            )
        return batch.agreement, packed


def _on_host(leaf: Any) -> Any:
    return leaf.detach().cpu() if isinstance(leaf, torch.Tensor) else leaf


def _named(fingerprint: Mapping[str, str]) -> dict[str, str]:
    return {f"evaluation {name}": value for name, value in fingerprint.items()}


def _with_last(items: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    for item, following in itertools.pairwise(itertools.chain(items, [None])):
        yield item, following is None


class _Once(Task):
    """A call of one iteration, which changes no state."""

    def __init__(self, fingerprint: Mapping[str, str]) -> None:
        self.fingerprint, self.parts = fingerprint, {"result": self}
        self.has_run = False
        self.result: Tree = None

    def save(self) -> Tree:
        return {"has_run": self.has_run, "result": self.result}

    def load(self, saved: Tree) -> None:
        self.has_run, self.result = saved["has_run"], saved["result"]

    @property
    def done(self) -> bool:
        return self.has_run

    @property
    def progress(self) -> Progress:
        return Progress()

    def finish(self, group: Group) -> Tree:
        return self.result
