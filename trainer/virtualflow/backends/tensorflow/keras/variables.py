"""Saving and loading a model's variables as parts of the training state, and hashing them."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.functions.function import Function, trace_own
from virtualflow.backends.tensorflow.step.node.effects import unique
from virtualflow.backends.tensorflow.step.sums import address_of
from virtualflow.core import codec
from virtualflow.core.checkpoint.frozen import FROZEN_BYTES
from virtualflow.core.codec import Frozen, Tree
from virtualflow.core.errors import FatalError


def _read(variable: Any) -> tf.Tensor:
    """Returns a tensor that shares the variable's memory. While it lives, TensorFlow writes new values elsewhere."""
    return (variable.value if isinstance(variable, keras.Variable) else variable).read_value()


def _as_array(tensor: tf.Tensor) -> np.ndarray:
    """Returns the tensor's values. A float32 tensor on a CPU is not copied."""
    return np.asarray(tensor if tensor.dtype == tf.float32 else tensor.numpy())


def _snapshot(variable: Any) -> np.ndarray:
    return _as_array(_read(variable))


def _named(tensor: tf.Tensor) -> Frozen:
    return Frozen(codec.checksum(_as_array(tensor)), tuple(tensor.shape), partial(_as_array, tensor))


def _is_unchanged_since(snapshot: np.ndarray, variable: Any) -> bool:
    """Returns whether the two still share their memory, which any write would have ended."""
    value = variable.value if isinstance(variable, keras.Variable) else variable
    on_cpu = value.dtype == tf.float32 and "CPU" in value.device
    return on_cpu and np.asarray(snapshot).ctypes.data == _snapshot(variable).ctypes.data


class Variables:
    """A part of the training state that holds a list of Keras or TensorFlow variables."""

    def __init__(self, name: str, variables: Iterable[Any]) -> None:
        self._name = name
        self.variables = list(variables)
        self._frozen: dict[int, tuple[tf.Tensor, Frozen]] = {}
        """Each frozen variable's tensor and its named array, by the id of the variable."""

    def note_frozen(self) -> None:
        """Has each large variable that is not trainable saved under its checksum, for as long as it keeps its value."""
        for variable in (variable for variable in self.variables if not variable.trainable):
            tensor = _read(variable)
            if tensor.dtype.is_numeric and tensor.shape.num_elements() * tensor.dtype.size >= FROZEN_BYTES:
                self._frozen[id(variable)] = tensor, _named(tensor)

    @property
    def frozen(self) -> dict[str, Frozen]:
        return {array.name: array for array in map(self._still_frozen, self.variables) if array}

    def value(self, variable: Any) -> Frozen | np.ndarray:
        return self._still_frozen(variable) or _snapshot(variable)

    def save(self) -> Tree:
        return {"values": list(map(self.value, self.variables))}

    def checksums(self) -> list[str]:
        """Fetches one variable at a time, so that the host never holds a GPU's whole state."""
        return [codec.checksum(_snapshot(variable)) for variable in self.variables]

    def _still_frozen(self, variable: Any) -> Frozen | None:
        if id(variable) not in self._frozen:
            return None
        (before, array), now = self._frozen.pop(id(variable)), _read(variable)
        if address_of(now) != address_of(before) and array.name != (array := _named(now)).name:
            return None
        self._frozen[id(variable)] = now, array
        return array

    def load(self, saved: Tree) -> None:
        theirs = [tuple(value.shape) for value in saved["values"]]
        ours = [tuple(variable.shape) for variable in self.variables]
        if theirs != ours:
            raise FatalError(
                f"The saved state does not fit this script's {self._name}: it has {len(theirs)} variables of shapes "
                f"{theirs[:8]}..., not {len(ours)} of {ours[:8]}... Undo the change, or use resume: Never."
            )
        for variable, value in zip(self.variables, saved["values"], strict=True):
            if isinstance(value, Frozen):
                if getattr(self._still_frozen(variable), "name", None) != value.name:
                    variable.assign(np.asarray(value))
            elif not _is_unchanged_since(value, variable):
                variable.assign(value)


class Checksum:
    """A checksum of variables' bits, which is computed on their devices because fetching them is far slower."""

    def __init__(self, variables: Iterable[Any]) -> None:
        values = [variable.value if isinstance(variable, keras.Variable) else variable for variable in variables]

        def of(value: tf.Variable) -> tf.Tensor:
            with tf.device(value.device):
                bits = (
                    tf.bitcast(value, {2: tf.int16}.get(value.dtype.size, tf.int32))
                    if value.dtype.is_floating
                    else value
                )
                # Squaring keeps one more here from making up for one less there. An overflow wraps around.
                return tf.reduce_sum(tf.square(tf.cast(bits, tf.int64)))

        numbers = [value for value in values if value.dtype.is_floating or value.dtype.is_integer]
        self._function = Function(
            trace_own(lambda: tf.convert_to_tensor(list(map(of, numbers)), tf.int64), []), pure=True
        )

    def __call__(self) -> int:
        return int.from_bytes(hashlib.blake2b(self._function()[0].numpy().tobytes(), digest_size=5).digest())


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Returns the compiled optimizer, and any that the model holds as attributes, as a GAN does."""
    held = [value for _, value in sorted(vars(model).items())]
    held += [item for value in held if isinstance(value, list | tuple) for item in value]
    return unique(value for value in held if isinstance(value, keras.Optimizer))


def digest_of(variables: Sequence[Any]) -> str:
    sha = hashlib.sha256()
    for variable in variables:
        value = _snapshot(variable)
        sha.update(f"{value.dtype.name}{value.shape}".encode())
        sha.update(value.data if value.dtype == np.float32 else value.tobytes())
    return sha.hexdigest()


def trained_state(model: keras.Model) -> list[keras.Variable]:
    return [*model.weights, *(variable for optimizer in optimizers_of(model) for variable in optimizer.variables)]


def digest(model: keras.Model) -> str:
    """Returns the SHA-256 of a model's weights and its optimizers' state, as hex."""
    return digest_of(trained_state(model))
