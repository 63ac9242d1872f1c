"""Reads a `tf.data.Dataset`, whose state is its iterator's, its shuffles' seeds and its functions' variables."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.data import tf_obstacles
from virtualflow.backends.tensorflow.data.converter import KerasConverter
from virtualflow.backends.tensorflow.data.decoder import Decoder
from virtualflow.backends.tensorflow.data.deferred_maps import split
from virtualflow.backends.tensorflow.data.tf_obstacles import calls_python, functions_in, python_code
from virtualflow.backends.tensorflow.internals import tf_data
from virtualflow.backends.tensorflow.internals.keras_variables import stores_seed
from virtualflow.backends.tensorflow.internals.tf_graphs import is_none_spec
from virtualflow.backends.tensorflow.internals.tf_shuffles import seeds_of
from virtualflow.backends.tensorflow.step.batch import Layout, is_composite, leaves_of, spec_of
from virtualflow.backends.tensorflow.step.functions.graphs import writes_variables
from virtualflow.backends.tensorflow.step.node.effects import unique
from virtualflow.core.codec import Tree
from virtualflow.core.data.leaves import Leaves, checksum, cut, dense_arrays, rows_of
from virtualflow.core.data.reader import CannotSave, Reader
from virtualflow.core.data.source import Batch
from virtualflow.core.errors import FatalError
from virtualflow.core.internals.attributes import attach, attached
from virtualflow.core.streams import Stream, globals_kept, globals_state


def _present(spec: tf.TypeSpec) -> tf.TypeSpec | None:
    return None if is_none_spec(spec) else spec


def _flat(nested: Any) -> Leaves:
    return [leaf for leaf in tf.nest.flatten(nested) if leaf is not None]


class DatasetReader(Reader):
    """Iterates over the base pipeline, and has a `Decoder` apply any deferred maps to this worker's rows."""

    converter: KerasConverter

    def __init__(self, dataset: tf.data.Dataset, stream: Stream, virtual_nodes: int) -> None:
        super().__init__(KerasConverter(), stream, virtual_nodes)
        count = int(dataset.cardinality())
        self.batches, self.endless = count if count >= 0 else None, count == tf.data.INFINITE_CARDINALITY
        self._dataset = dataset
        self._element = tf.nest.map_structure(_present, dataset.element_spec)
        stages, functions = tf_data.stages_in(dataset), functions_in(dataset)
        self._shuffles = [seeds for seeds in map(seeds_of, stages) if seeds]
        self._variables = unique(v for each in functions if writes_variables(each.graph) for v in each.variables)
        self._code = python_code(functions)
        self.shared = set(map(id, (*self._shuffles, *self._variables, *self._code.own)))
        self._iterator: Iterator[Any] | None = None
        self._decoded_first: Leaves | None = None

        calling = [stage for stage in stages if calls_python(tf_data.functions_of(stage))]
        stateful = [stage for stage in calling if _has_python_state(stage)]
        self._plan(stateful)
        if any(function.stage in calling for function in self._split.maps):
            # A look at the first batch could not be undone in Python code further up.
            if self.hidden_state or calls_python(functions_in(self._split.head)):
                self._plan(calling)
            elif not self._maps_repeat():
                self._plan(calling)
                self.hidden_state = "a numpy_function or py_function gives other results each time"
        self._outside = tf_obstacles.outside_state(self._head_code)
        self._globals = globals_state()

    def expect_passes(self, passes: int) -> None:
        attach(self._dataset, "passes", passes := attached(self._dataset, "passes", 0) + passes)
        if passes > 1 and not self.endless and (operation := tf_obstacles.repeated_draw(self._split.head)):
            raise FatalError(
                f"The dataset uses {operation}, and would draw the same numbers for the same examples in every epoch, "
                "because TensorFlow starts seeded draws afresh for each pass. Draw in a map that only map, shuffle, "
                "repeat, batch and prefetch follow, or after a shuffle, or with Keras's layers. If the numbers are "
                "meant to stay, put cache() after it.",
                "RepeatedAugmentation",
            )

    def open(self, pass_index: int) -> bool:
        self._iterator = iter(self._base)
        return True

    def fetch(self, pass_index: int, index: int) -> Leaves | None:
        assert self._iterator
        while (nested := next(self._iterator, None)) is not None:
            tensors = [leaf if self._stays_a_tensor(leaf) else np.asarray(leaf) for leaf in _flat(nested)]
            if not self._decoder:
                return tensors
            rows = rows_of(tensors) if self._split.row_maps else 0
            states = self._decoder.count(rows, is_kept := self._split.full_batch in (None, rows))
            if is_kept:
                return [*tensors, states]
        return None

    def inspect(self, first: Leaves, second: Leaves | None) -> Layout:
        if globals_state() != self._globals:
            raise FatalError(
                "The dataset draws from random or numpy.random on TensorFlow's threads, in a race with all other code "
                "that uses them, so its batches would differ from worker to worker and from run to run. Give it a "
                "generator of its own, such as np.random.default_rng(seed).",
                "SharedRandomness",
            )
        self.review()
        arrays = dense_arrays(first)
        size = sum(sum(map(len, array.flat)) if array.dtype == object else array.nbytes for array in arrays)
        too_large = tf_obstacles.buffer_obstacle(self._dataset, self._split.head, size, self.rows(first))
        self.obstacle = self.obstacle or too_large
        return Layout.of(self._element, spec_of)

    def start(self, leaves: Leaves, pass_index: int, index: int, nodes: range) -> Callable[[], Batch]:
        if self._decoder:
            return self._decoder.start(leaves, pass_index, index, nodes)
        return super().start(self._ordered(leaves), pass_index, index, nodes)

    def settle(self) -> None:
        if self._decoder and self._calls_python:
            self._decoder.settle()

    def rows(self, first: Leaves) -> int:
        return rows_of(self._whole(first))

    def sample(self, first: Leaves, rows: int) -> Leaves:
        return cut(self._whole(first), range(rows))

    def end_pass(self, pass_index: int) -> None:
        self._iterator = None

    def close(self) -> None:
        if self._decoder:
            self._decoder.close()

    def review(self) -> None:
        now = tf_obstacles.outside_state(self._head_code)
        for name in (name for name, value in now.items() if value != self._outside.get(name)):
            self.hidden_state = self.hidden_state or f"a numpy_function or py_function uses {name}, which changes"

    def lasting(self) -> Tree:
        return {
            "shuffles": [seeds.save() for seeds in self._shuffles],
            "variables": [variable.numpy() for variable in self._variables],
            "generators": self._code.save(),
        }

    def pass_start(self) -> Tree:
        return None if self.hidden_state else self.lasting()

    def snapshot(self) -> dict[str, Tree]:
        while True:  # A prefetch may begin a repeat's next pass at any moment, and take a seed for it.
            lasting = self.lasting()
            try:
                position = tf_data.iterator_state(self._iterator)
            except tf.errors.OpError as error:
                raise CannotSave(f"TensorFlow cannot save its iterator ({error.message[-300:]})") from None
            if lasting["shuffles"] == [seeds.save() for seeds in self._shuffles]:
                return {"lasting": lasting, "position": position, "names": self._names}

    def restore(self, saved: Tree) -> bool:
        before, lasting = self.lasting(), saved["lasting"]
        if any(len(before[name]) != len(lasting[name]) for name in before) or (
            "names" in saved and saved["names"] != self._names
        ):
            return False
        try:
            iterator = iter(self._base) if "position" in saved else None
            if iterator:
                tf_data.restore_iterator(iterator, saved["position"])
        except tf.errors.OpError:
            self._load(before)
            return False
        self._iterator = iterator  # This also stops the threads of the previous iterator.
        self._load(lasting)
        return True

    @cached_property
    def _names(self) -> int:
        """A checksum of the strings that the pipeline starts from, because an iterator's state holds some of them."""
        given = [tensor for stage in tf_data.stages_in(self._dataset) for tensor in tf_data.given_tensors(stage)]
        return checksum([tensor for tensor in given if tensor.dtype == tf.string])

    def _stays_a_tensor(self, leaf: Any) -> bool:
        """Undecoded records only go back into TensorFlow, and NumPy would copy them twice."""
        return is_composite(leaf) or (leaf.dtype == tf.string and bool(self._split.row_maps))

    def _load(self, lasting: Tree) -> None:
        for seeds, saved in zip(self._shuffles, lasting["shuffles"], strict=True):
            seeds.load(saved)
        for variable, value in zip(self._variables, lasting["variables"], strict=True):
            variable.assign(value)
        self._code.load(lasting["generators"])

    def _plan(self, staying: list[tf.data.Dataset]) -> None:
        """Splits the pipeline, leaving the maps in `staying` where they are, and finds what in it cannot be saved."""
        self._split = parts = split(self._dataset, staying)
        options = tf.data.Options()
        options.experimental_warm_start = False  # A restored iterator must wait for its shuffles' seeds.
        if parts.maps:  # There is little left to tune, and the end of a pass would often wait for the tuner to wake.
            options.autotune.enabled = False
        self._base = parts.base.with_options(options)
        self._decoder = Decoder(parts, self._ordered, self._stream, self._virtual_nodes) if parts.maps else None
        self.converter.specs = _flat(tf.nest.map_structure(_present, parts.base.element_spec))
        self.converter.specs += [tf.TensorSpec([None, 2], tf.int64)] * bool(parts.maps)
        moved = [function.traced for function in parts.maps]
        self._calls_python = calls_python(moved)
        self.starts_ahead = all(stores_seed(variable) for function in moved for variable in function.variables)
        self._head_code = python_code(functions_in(parts.head))
        self.hidden_state = tf_obstacles.hidden_state(parts.head, self._head_code)
        self.obstacle = tf_obstacles.obstacle(parts.head, self._head_code)
        self.needs_first_pass = any(tf_data.kind_of(stage) == "Cache" for stage in tf_data.stages_in(parts.head))

    def _maps_repeat(self) -> bool:
        """Returns whether the Python code in the deferred maps gives the same first batch twice."""
        assert self._decoder
        before = self.lasting()
        with globals_kept():
            self.open(0)
            first, self._iterator = self.fetch(0, 0), None
            self._load(before)
            if first is None:
                return False
            once, again = (self._decoder.whole(first, 0, 0)() for _ in range(2))
        return checksum(once) == checksum(again)

    def _whole(self, first: Leaves) -> Leaves:
        if self._decoded_first is None:
            self._decoded_first = self._decoder.whole(first, 0, 0)() if self._decoder else self._ordered(first)
        return self._decoded_first

    def _ordered(self, tensors: Leaves) -> Leaves:
        """Puts tensors from TensorFlow's order into Keras's, because the two flatten an ordered dict differently."""
        remaining = iter(tensors)
        return leaves_of(tf.nest.map_structure(lambda spec: spec and next(remaining), self._element))


def _has_python_state(stage: tf.data.Dataset) -> bool:
    code = python_code(tf_data.functions_of(stage))
    return bool(code.own or code.holds_iterator or code.holds_shared)
