"""TensorFlow's eager context: its settings, and a second one for collectives."""

import itertools

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core
from tensorflow.python.framework import config

_CHUNK_BYTES = 1 << 16
"""TensorFlow cuts what it sends into strings of this size. At its default of 4 KB, a transfer takes a third longer."""


def set_determinism(on: bool) -> None:
    """Only turning it on is public. Assumes that it can be turned off again at any time."""
    if on:
        tf.config.experimental.enable_op_determinism()
    else:
        config.disable_op_determinism()


def function_config() -> bytes:
    """The settings with which TensorFlow would run a function, such as soft placement and the graph optimisers."""
    return bytes(context.context().function_call_options.config_proto_serialized)


class CollectiveContext:
    """A second eager context, in which only collectives run.

    Forming a group anew empties its context's caches. In the script's own context, every traced function would then be
    optimised again. Tensors cross between the two through DLPack, which shares their memory. It has no GPU.
    """

    def __init__(self) -> None:
        self._config = context.context().config
        self._config.device_count["GPU"] = 0
        self._config.ClearField("gpu_options")
        self._config.experimental.recv_buf_max_chunk = _CHUNK_BYTES
        options = pywrap_tfe.TFE_NewContextOptions()
        try:
            pywrap_tfe.TFE_ContextOptionsSetConfig(options, self._config.SerializeToString())
            self._handle = pywrap_tfe.TFE_NewContext(options)
        finally:
            pywrap_tfe.TFE_DeleteContextOptions(options)

    def form(self, leader: str, server: tf.train.ServerDef) -> None:
        """Assumes that a running server takes on a new cluster, and that this clears an earlier abort."""
        server.default_session_config.CopyFrom(self._config)
        server.default_session_config.experimental.collective_group_leader = leader
        pywrap_tfe.TFE_EnableCollectiveOps(self._handle, server.SerializeToString())

    def abort(self, message: str) -> None:
        """From any thread: fails the collectives that wait, and all later ones until the next `form`."""
        pywrap_tfe.TFE_AbortCollectiveOps(self._handle, tf.errors.ABORTED, message)

    def borrow(self, tensor: tf.Tensor) -> tf.Tensor:
        """The same memory, as an input for `run` and for nothing else."""
        return pywrap_tfe.TFE_FromDlpackCapsule(tf.experimental.dlpack.to_dlpack(tensor), self._handle)

    def run(self, operation: str, device: str, inputs: list[tf.Tensor], attributes: dict[str, object]) -> tf.Tensor:
        """Runs an operation on borrowed tensors, and returns its result in the script's context."""
        flat = tuple(itertools.chain.from_iterable(attributes.items()))
        try:
            [result] = pywrap_tfe.TFE_Py_Execute(self._handle, device, operation, inputs, flat, 1)
        except core._NotOkStatusException as error:
            raise core._status_to_exception(error) from None
        return tf.experimental.dlpack.from_dlpack(tf.experimental.dlpack.to_dlpack(result))
