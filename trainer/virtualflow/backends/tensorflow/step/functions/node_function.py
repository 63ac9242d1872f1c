"""A virtual node's function, for each shape of data that occurs."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_graphs import inlined
from virtualflow.backends.tensorflow.step.functions.function import Function, trace, trace_own
from virtualflow.backends.tensorflow.step.functions.gradient_hooks import HookedFunction
from virtualflow.backends.tensorflow.step.functions.segments import cut
from virtualflow.backends.tensorflow.step.functions.uploads import PackedFunction, can_be_packed, upload
from virtualflow.backends.tensorflow.step.functions.xla import REFUSALS, Compiler, call_compiled, call_plainly, cause_of
from virtualflow.core.task import Buckets

UPLOAD_WORDS = 1 << 24
"""An upload takes no further node once it has this many words of 4 bytes, so that a long share needs little memory."""

Variant = Callable[..., list[tf.Tensor]]

Finish = Callable[[Callable[..., Any], Callable[[], Any]], Any]
"""It takes `call_compiled` or `call_plainly`, and a function that returns the node's tensors, and makes the results."""


def whole(call: Callable[..., Any], tensors: Callable[[], Any]) -> Any:
    return call(tensors)


class NodeFunction:
    """A virtual node's function. The script's code is traced once, for any number of rows.

    Where shapes must be fixed, that trace is wrapped for each number of rows. XLA takes seconds for each new shape, so
    it gets only batches whose examples are shaped as in `try_compiling`. Others, such as batches that are padded to
    their own longest sequence, run without it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        fixed: Sequence[tf.TensorSpec],
        data: Sequence[Any],
        compiler: Compiler,
        finish: Finish = whole,
    ) -> None:
        """`function` takes arguments of the `fixed` specs, and then the leaves of the data."""
        self._fixed = len(fixed)
        self._specs = [*fixed, *data]
        self._compiler = compiler
        self._finish = finish
        self._variants: dict[tuple[Any, ...], Variant] = {}
        self._buckets: Buckets = ()
        self._lock = threading.Lock()
        self._compiled_shapes: list[Any] | None = None
        self._general: Variant | None = None
        self.obstacle: str | None = None
        """The reason why XLA is not used, if it was wanted."""
        if compiler.fixes_shapes:
            self.traced = trace(function, self._specs)
        else:
            self.traced = trace(lambda *inputs: finish(call_plainly, lambda: function(*inputs)), self._specs)
            self._general = Function(self.traced, pure=True)

    def try_compiling(self, *arguments: Any) -> None:
        """Decides whether to use XLA, by a dry run on arguments that are the same on every worker."""
        if not self._compiler.xla:
            return
        if not all(isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string for spec in self._specs):
            self.obstacle = "it takes strings, or ragged or sparse tensors"
        self.obstacle = self.obstacle or self._compiler.obstacle(self.traced)
        if self.obstacle:
            return
        self._compiled_shapes = [tuple(leaf.shape[1:]) for leaf in arguments[self._fixed :]]
        try:
            self(*arguments)
        except tf.errors.ResourceExhaustedError:
            pass  # That is no property of the graph. The warm-up step meets it again, and knows the cure.
        except REFUSALS as error:
            self._compiled_shapes, self.obstacle = None, cause_of(error)

    def hand_over(self, buckets: Buckets) -> None:
        """Has these results go to the thread's listener as they are made. Call it before the first call."""
        self._buckets = buckets
        if buckets and self._general:
            self._general = HookedFunction(self.traced, self.traced, self._specs, buckets)

    def same_weights(self) -> AbstractContextManager[None]:
        """Surrounds calls between which no weight changes, so that they share what follows from the weights alone."""
        return self._general.transposes.shared() if isinstance(self._general, HookedFunction) else nullcontext()

    @property
    def compiled(self) -> bool:
        return self._compiled_shapes is not None

    def __call__(self, *arguments: Any) -> list[tf.Tensor]:
        return (self._general or self._variant(arguments))(*arguments)

    def ready(self, nodes: Iterable[Sequence[Any]]) -> list[Callable[[], list[tf.Tensor]]]:
        """Takes the arguments of nodes that will run in turn on this thread. Returns calls for the first few.

        These are as many as go to a GPU in one upload, or else one.
        """
        calls: list[tuple[PackedFunction, Sequence[Any]]] = []
        for arguments in nodes:
            if not isinstance(variant := self._general or self._variant(arguments), PackedFunction):
                if not calls:
                    return [partial(variant, *arguments)]
                break
            calls.append((variant, arguments))
            if sum(function.length for function, _ in calls) >= UPLOAD_WORDS:
                break
        vectors = upload(calls) if calls else []
        return [partial(each.of_vector, vector) for (each, _), vector in zip(calls, vectors, strict=True)]

    def _variant(self, arguments: Sequence[Any]) -> Variant:
        leaves = arguments[self._fixed :]
        xla = self._compiled_shapes == [tuple(leaf.shape[1:]) for leaf in leaves]
        key = xla, leaves[0].shape[0], *(tuple(each.shape) for each in arguments[: self._fixed] if xla)
        with self._lock:
            if key not in self._variants:
                self._variants[key] = self._build(arguments, xla)
            return self._variants[key]

    def _build(self, arguments: Sequence[Any], xla: bool) -> Variant:
        if (
            xla
            and self._buckets
            and (segments := cut(self.traced, self._buckets, partial(self._finish, call_compiled), arguments))
        ):
            return segments

        def virtual_node(*inputs: Any) -> Any:
            return self._finish(call_compiled if xla else call_plainly, lambda: self.traced(*inputs))

        def in_line(*inputs: Any) -> Any:
            """Inlines the trace, because a gradient hook cannot see into a call."""
            flat = inlined(self.traced, tf.nest.flatten(inputs, expand_composites=True))
            results = tf.nest.pack_sequence_as(self.traced.structured_outputs, flat, expand_composites=True)
            return self._finish(call_plainly, lambda: results)

        specs = list(map(_exact_spec if xla else _spec_with_rows, arguments, self._specs))
        if xla and self._compiler.gpu and self._fixed == 1 and can_be_packed(specs):  # More would be on the GPU.
            return PackedFunction(lambda inputs: self._finish(call_compiled, lambda: self.traced(*inputs())), specs)
        if not xla:  # Their lengths may vary with the examples' shapes.
            specs[: self._fixed] = self._specs[: self._fixed]
        traced = trace_own(virtual_node, specs)
        if self._buckets and not xla:
            return HookedFunction(trace_own(in_line, specs), traced, specs, self._buckets, folds_shapes=True)
        return Function(traced, pure=True, folds_shapes=not xla)


def _exact_spec(value: Any, spec: Any) -> Any:
    return tf.TensorSpec(value.shape, spec.dtype) if isinstance(spec, tf.TensorSpec) else spec


def _spec_with_rows(value: Any, spec: Any) -> Any:
    if isinstance(spec, tf.TensorSpec) and spec.shape.rank:
        return tf.TensorSpec([value.shape[0], *spec.shape[1:]], spec.dtype)
    return spec
