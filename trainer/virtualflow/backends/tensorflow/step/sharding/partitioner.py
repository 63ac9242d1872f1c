"""Makes a virtual node's trace compute its part of what the same code computes on the whole batch.

The partitioner sees each operation as it is traced, and gives each output a `Kind`. If an operation cannot work on its
inputs as they are, it is given others in their place: sums over the nodes, or all nodes' rows. That happens before a
gradient tape records the operation, so the backward pass follows by itself, and needs no rules of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_graphs import (
    copy_operation,
    has_own_order,
    operations_observed,
    replace_input,
)
from virtualflow.backends.tensorflow.internals.tf_tapes import (
    BackwardPass,
    custom_gradients_observed,
    is_watched,
)
from virtualflow.backends.tensorflow.step.functions.graphs import ancestors, descendants, origin
from virtualflow.backends.tensorflow.step.sharding.collectives import Collective, Collectives, scaled
from virtualflow.backends.tensorflow.step.sharding.custom_gradients import can_be_split
from virtualflow.backends.tensorflow.step.sharding.kinds import (
    Averaged,
    CrossesRows,
    Kind,
    Opaque,
    Partial,
    Ratio,
    Replicated,
    RowIndexes,
    Sharded,
    Sizes,
    Summed,
    are_replicated,
    is_zero,
    require,
)
from virtualflow.backends.tensorflow.step.sharding.linear_rules import adds_up, summands
from virtualflow.backends.tensorflow.step.sharding.propagation import BRANCHES, CALLS, LOOPS, propagate

FIXED, FROM_SHAPES, WHOLE = Replicated


class Indivisible(Exception):
    """Only one node that has all the rows can compute this step. The message names the operation to blame."""


class Partitioner:
    """Follows and rewrites one trace of a virtual node. Trace inside `tapes.followed`, and then call `finish`.

    If `divided` is false, the node is the whole batch, and every tensor counts as a sum of one part.
    """

    def __init__(self, place: tf.Tensor, key: tf.Tensor, leaves: Sequence[Any], divided: bool) -> None:
        """All of the node's random draws must follow from `key`."""
        self.collectives = Collectives(place)
        self.divided = divided
        self.graph, self._key = place.graph, key
        self._kinds: dict[int, Kind] = {}
        self._replaced: dict[tf.Operation, dict[int, tf.Tensor]] = {}
        """The original inputs of the operations that have been given others."""
        self._obstacles: dict[tf.Operation, tf.Operation] = {}
        """For each operation whose result would be wrong, the operation that is to blame."""
        self._agreed: set[tf.Operation] = set()
        self._current: tf.Operation | None = None
        self.is_paused = self._is_per_node = False
        self.mark(self.collectives.rows, Sizes(np.array(True)))
        for leaf in leaves:
            self.mark_rows(leaf)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follows every operation that is traced inside this block. `tapes.followed` adds the gradient tapes."""
        if not self.divided:
            yield
            return
        with (
            operations_observed(self.graph, self._follow),
            custom_gradients_observed(self.graph, lambda: partial(self._check_backward_pass, self._is_per_node)),
        ):
            yield

    @contextmanager
    def per_node(self, is_per_node: bool = True) -> Iterator[None]:
        """Lets the operations in this block that cross rows see only the node's own rows."""
        before, self._is_per_node = self._is_per_node, is_per_node
        try:
            yield
        finally:
            self._is_per_node = before

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the operations in this block alone. The code in it must handle the split and `mark` its results."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def kind(self, tensor: tf.Tensor) -> Kind:
        if not self.divided:
            return Summed()
        kind = self._kinds.get(id(tensor), FIXED)
        if kind is not Opaque.PER_NODE:
            return kind
        return Averaged() if tensor.shape.is_fully_defined() and tensor.dtype.is_floating else Opaque.UNKNOWN

    def mark(self, tensor: tf.Tensor, kind: Kind) -> tf.Tensor:
        """Sets a tensor's kind, and returns the tensor."""
        if tf.is_symbolic_tensor(tensor):  # The graph keeps it alive, so no other tensor gets its id.
            self._kinds[id(tensor)] = kind
        return tensor

    def mark_rows(self, value: Any) -> None:
        """Declares that a dense, ragged or sparse tensor holds the node's rows along its first axis."""
        for tensor in tf.nest.flatten(value, expand_composites=True):
            self.mark(tensor, Sharded(width=1) if tensor is value else Opaque.COMPONENT)

    def is_per_node(self, tensor: tf.Tensor) -> bool:
        return self._kinds.get(id(tensor)) is Opaque.PER_NODE

    def traced_inputs(self, op: tf.Operation) -> list[tf.Tensor]:
        """Returns the inputs that an operation had before any were replaced."""
        return [self._replaced.get(op, {}).get(index, tensor) for index, tensor in enumerate(op.inputs)]

    def part(self, tensor: Any) -> Any:
        """Returns this node's term of a sum over the nodes that equals the tensor's value on the whole batch."""
        if isinstance(tensor, tf.IndexedSlices):
            return scaled(tensor, self.part)
        kind, nodes = self.kind(tensor), self.collectives
        if adds_up(kind):
            return tensor
        with self.paused():
            if isinstance(kind, Ratio):
                part = tf.math.divide_no_nan(self.numerator(tensor), tf.cast(self.total(kind.count), tensor.dtype))
            elif isinstance(kind, Averaged) or (kind in (FIXED, FROM_SHAPES) and tensor.dtype.is_floating):
                part = nodes.by_share(tensor)
            else:
                part = nodes.as_part(tensor if kind in (FIXED, FROM_SHAPES) else self._whole(tensor))
        return self.mark(part, Summed())

    def numerator(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the numerator of a tensor whose kind is `Ratio`."""
        kind = self.kind(tensor)
        assert isinstance(kind, Ratio)
        with self.paused():
            numerator = tensor * tf.cast(kind.weight, tensor.dtype) if kind.numerator is None else kind.numerator
            return tf.cast(numerator, tensor.dtype)

    def total(self, count: tf.Tensor) -> tf.Tensor:
        """Returns the sum over the nodes of a tensor that has no gradient."""
        with self.paused():
            return self.mark(tf.cast(self.collectives.all_reduce(tf.cast(count, tf.float64)), count.dtype), WHOLE)

    def finish(self, results: Sequence[tf.Tensor]) -> list[Collective]:
        """Returns the exchanges that the trace needs, or raises `Indivisible`.

        If the results need none, then assertions and printing get back the inputs that they were traced with.
        """
        if not self.divided:
            return []
        exchanges, needed = self.collectives.exchanges.values(), set(ancestors(results))
        if any(exchange.result.op in needed for exchange in exchanges):
            needed = set(ancestors([*results, *filter(has_own_order, self.graph.get_operations())]))
        for marker, cause in self._obstacles.items():
            if marker in needed:
                raise Indivisible(origin(cause))
        for op in (op for op in self._replaced if op not in needed):
            for index, tensor in self._replaced[op].items():
                replace_input(op, index, tensor)
        return [exchange for exchange in exchanges if exchange.result.op in needed]

    def finish_with_rows(self, results: Sequence[tf.Tensor]) -> None:
        """Finishes a trace whose results are to be joined along the first axis.

        Raises `Indivisible` if it needs an exchange, or if a result is not made of rows.
        """
        for exchange in self.finish(results):
            raise Indivisible(origin(exchange.result.op))
        for result in results if self.divided else ():
            if self.kind(result) not in (Sharded(), Opaque.COMPONENT):
                raise Indivisible(origin(result.op))

    def _follow(self, op: tf.Operation) -> None:
        given = [self._kinds.get(id(tensor), FIXED) for tensor in op.inputs]
        if all(kind is FIXED for kind in given) or not op.outputs:
            return
        kinds: Sequence[Kind] = [Opaque.UNKNOWN] * len(op.outputs)
        if not self.is_paused:
            self._current = op
            with self.paused():
                kinds = self._adapt_per_node(op, given) if self._is_per_node else self._adapt(op)
            self._current = None
            if op.type in CALLS and op in self._replaced:  # A tape records a call's inputs as they were passed.
                self._obstacles[op] = op
        self._kinds.update(zip(map(id, op.outputs), kinds, strict=True))

    def _adapt_per_node(self, op: tf.Operation, given: list[Kind]) -> Sequence[Kind]:
        with suppress(CrossesRows):
            return self._accept(op, given)
        self._replace(op, self.collectives.broadcast, lambda _, kind: kind is WHOLE)
        return [Opaque.PER_NODE] * len(op.outputs)

    def _adapt(self, op: tf.Operation) -> Sequence[Kind]:
        """Tries the cheapest changes of the operation's inputs first, and ends with the whole batch."""
        for change in (None, self._add_parts, self._count_all_rows, self._combine_counts, self._combine_parts):
            if change is None or change(op):
                with suppress(CrossesRows):
                    return self._accept(op, list(map(self.kind, op.inputs)))
        self._replace(op, self._whole, lambda _, kind: not isinstance(kind, Replicated))
        return self._accept(op, list(map(self.kind, op.inputs)))

    def _accept(self, op: tf.Operation, given: list[Kind]) -> Sequence[Kind]:
        kinds = propagate(op, given)
        watched_whole = any(kind is WHOLE and is_watched(tensor) for tensor, kind in zip(op.inputs, given, strict=True))
        if op.type == "IdentityN":
            self._check_custom_gradient(op, watched_whole)
        elif are_replicated(given):
            if WHOLE in given:
                self._replace(op, self._whole, lambda _, kind: kind is not WHOLE)
        elif watched_whole:
            # Making the parts whole too spares the backward pass an exchange.
            require(self._is_per_node or not any(isinstance(kind, Partial) for kind in given))
            self._replace(op, self.collectives.broadcast, lambda _, kind: kind is WHOLE)
        if isinstance(ratio := kinds[0], Ratio) and op.type in ("RealDiv", "DivNoNan") and ratio.count is op.inputs[1]:
            require(not is_watched(ratio.count))
            # A node that has nothing to count must not put a NaN into the gradient.
            weight = tf.where(tf.equal(ratio.count, 0), tf.ones_like(ratio.count), ratio.count)
            self._set_input(op, 1, weight)
            return [replace(ratio, weight=weight)]
        return kinds

    def _check_custom_gradient(self, op: tf.Operation, watched_whole: bool) -> None:
        """Notes an obstacle if an input was replaced inside a `tf.custom_gradient`, whose gradient would not know of
        it.
        """
        watched = [tensor for tensor in op.inputs if is_watched(tensor)]
        changed = self._replaced.keys() & descendants(op.inputs) if watched else set()
        is_mixed = watched_whole and any(self.kind(tensor) is not WHOLE for tensor in watched)
        if is_mixed or (changed and not changed.isdisjoint(ancestors(op.inputs))):
            self._obstacles[op] = op

    def _check_backward_pass(self, is_per_node: bool, backward: BackwardPass) -> None:
        if backward.operations and not (is_per_node or can_be_split(backward, self.kind)):
            self._obstacles.update(dict.fromkeys(backward.operations, backward.operations[0]))

    def _add_parts(self, op: tf.Operation) -> bool:
        """Turns each term of an addition into the node's part of a sum, so that sums and means can be added."""
        terms = [(op.inputs[place], self.kind(op.inputs[place])) for place in summands(op)]
        if not any(isinstance(kind, Partial) for _, kind in terms):
            return False
        for tensor, kind in terms:
            is_known = isinstance(kind, Partial | Replicated) or adds_up(kind)
            if not (is_known and tensor.shape.is_fully_defined()) or (kind is WHOLE and is_watched(tensor)):
                return False
        for place, (tensor, kind) in enumerate(terms):
            if not is_zero(tensor, kind):
                self._set_input(op, place, self.part(tensor))
        return True

    def _count_all_rows(self, op: tf.Operation) -> bool:
        return self._replace(op, self.of_all_rows, lambda _, kind: isinstance(kind, Sizes))

    def _combine_counts(self, op: tf.Operation) -> bool:
        """Combines the inputs that have no gradient, such as a mask's sum. They often need no run of the model."""
        return self._replace(op, self._whole, lambda tensor, kind: isinstance(kind, Partial) and not is_watched(tensor))

    def _combine_parts(self, op: tf.Operation) -> bool:
        return self._replace(op, self._whole, lambda _, kind: isinstance(kind, Partial))

    def _replace(
        self, op: tf.Operation, convert: Callable[[tf.Tensor], tf.Tensor], chosen: Callable[[tf.Tensor, Kind], bool]
    ) -> bool:
        inputs = [(index, tensor) for index, tensor in enumerate(op.inputs) if chosen(tensor, self.kind(tensor))]
        for index, tensor in inputs:
            self._set_input(op, index, convert(tensor))
        return bool(inputs)

    def _set_input(self, op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
        if tensor is not op.inputs[index]:
            self._replaced.setdefault(op, {}).setdefault(index, op.inputs[index])
            replace_input(op, index, tensor)

    def of_all_rows(self, sizes: tf.Tensor) -> tf.Tensor:
        """Returns the value that a tensor of the kind `Sizes` has on the whole batch. Call it while paused."""
        kind, nodes = self.kind(sizes), self.collectives
        assert isinstance(kind, Sizes)
        if kind.order.selection is not None:
            return self.mark(nodes.all_reduce(tf.where(kind.of_rows, sizes, nodes.on_first_node(sizes))), WHOLE)
        wide = tf.cast(sizes, tf.float64) / nodes.rows * nodes.batch_rows
        whole = tf.cast(wide if sizes.dtype.is_floating else tf.round(wide), sizes.dtype)
        return self.mark(tf.where(kind.of_rows, whole, sizes), FROM_SHAPES)

    def _whole(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the tensor's value on the whole batch, for an operation that every node runs alike."""
        kind, nodes = self.kind(tensor), self.collectives
        can_travel = tensor.dtype.is_numeric or tensor.dtype.is_bool
        if kind is WHOLE:
            return tensor
        if isinstance(kind, Replicated):
            self._draw_alike(tensor)
            if tensor.dtype == tf.resource and self._current and self._current.type in LOOPS | BRANCHES:
                return self.unavailable(tensor) if is_watched(tensor) else tensor
            if kind is FIXED or not can_travel:
                whole = nodes.as_whole(tensor)
                return tensor if whole is tensor else self.mark(whole, WHOLE)
            whole = nodes.of_first_node(tensor)
        elif isinstance(kind, Sizes):
            return self._whole(self.of_all_rows(tensor))
        elif isinstance(kind, RowIndexes):
            whole = copy_operation(tensor.op, list(map(self._whole, tensor.op.inputs)))[tensor.value_index]
        elif isinstance(kind, Sharded) and can_travel and kind.order.shuffle is None:
            whole = nodes.all_gather(tensor, kind.axis)
        elif isinstance(kind, Ratio) and tensor.shape.is_fully_defined():
            count = tf.cast(self.total(kind.count), tensor.dtype)
            whole = tf.math.divide_no_nan(nodes.all_reduce(self.numerator(tensor)), count)
        elif isinstance(kind, Partial) and tensor.shape.is_fully_defined():
            whole = nodes.all_reduce(self.part(tensor))
        else:
            return self.unavailable(tensor)
        return self.mark(whole, WHOLE)

    def unavailable(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns a substitute for a whole value that cannot be had. The trace fails only if its results need it."""
        copy = tf.identity(tensor)
        self._obstacles[copy.op] = self._current or tensor.op
        return self.mark(copy, WHOLE)

    def _draw_alike(self, tensor: tf.Tensor) -> None:
        """Makes every node use the first node's key for the random draws that lead to this tensor."""
        waiting = [tensor]
        while waiting:
            source = waiting.pop()
            if source.op not in self._agreed and self.kind(source) in (FIXED, FROM_SHAPES):
                self._agreed.add(source.op)
                waiting += source.op.inputs
                self._replace(source.op, lambda _: self.collectives.first_place[:2], lambda each, _: each is self._key)
