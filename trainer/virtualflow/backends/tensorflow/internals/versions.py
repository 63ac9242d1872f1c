"""The tested versions of TensorFlow and Keras, the private names that they must have, and the check of both."""

import importlib.util
import warnings
from functools import reduce

TESTED = {"tensorflow": ((2, 19), (2, 22)), "keras": ((3, 15), (3, 16))}

# A test holds these two tables equal to what the source uses. The two raw operations are public, but recent.
PRIVATE_NAMES = {
    "tensorflow.compiler.tf2xla.python.xla": "optimization_barrier dynamic_slice dynamic_update_slice",
    "tensorflow.python.autograph.pyct.loader": "tempfile",
    "tensorflow.python.eager.context": "context Context.function_call_options",
    "tensorflow.python.eager.execute": "execute",
    "tensorflow.python.eager.function": "ConcreteFunction._call_flat",
    "tensorflow.python.eager.polymorphic_function.concrete_function": "_inference_name",
    "tensorflow.python.eager.record": "record_operation should_record_backprop stop_recording",
    "tensorflow.python.framework.config": "disable_op_determinism",
    "tensorflow.python.framework.random_seed": "_graph_to_seed_dict _graph_to_seed_dict.get",
    "tensorflow.python.ops.custom_gradient": "_graph_mode_decorator",
    "tensorflow.python.ops.gen_image_ops": "sample_distorted_bounding_box_v2",
    "tensorflow.python.ops.gen_math_ops": "add_n mat_mul batch_mat_mul_v2",
    "tensorflow.python.ops.gen_random_ops": "random_uniform random_uniform_int random_standard_normal "
    "truncated_normal random_shuffle multinomial random_gamma random_poisson_v2",
    "tensorflow.python.ops.gen_nn_ops": "max_pool_grad",
    "tensorflow.python.ops.nn_ops": "_sparse_softmax_cross_entropy_with_rank_2_logits",
    "tensorflow.python.ops.script_ops": "_py_funcs _py_funcs.get",
    "tensorflow.python.util._pywrap_util_port": "IsMklEnabled",
    "tensorflow.python.util.tf_decorator": "make_decorator",
    "tensorflow": "Operation._set_device Operation._add_control_input Operation._is_stateful Graph._create_op_internal "
    "Operation._update_input Operation._set_attr Graph._add_function_recursive "
    "data.Dataset._inputs data.Dataset._functions data.Dataset._flat_structure "
    "raw_ops.DisableCopyOnRead raw_ops.SyncDevice",
    "keras": "Model._flatten_layers Model._get_own_metrics Model._compute_loss Model._flatten_metrics_in_order "
    "Layer._maybe_build Variable._initialize Optimizer._all_reduce_sum_gradients Optimizer._distributed_tf_update_step",
    "keras.src.backend.common.global_state": "set_global_attribute",
    "keras.src.backend.common.masking": "get_keras_mask set_keras_mask",
    "keras.src.backend.common.stateless_scope": "get_stateless_scope",
    "keras.src.backend.tensorflow.trainer": "potentially_ragged_concat",
    "keras.src.losses.loss": "apply_mask",
    "keras.src.random.seed_generator": "global_seed_generator",
    "keras.src.saving.saving_lib": "H5IOStore _save_state",
    "keras.src.utils.file_utils": "is_remote_path",
}
"""The private names that can be looked up before TensorFlow has started, by their module."""

PRIVATE_INSTANCE_ATTRIBUTES = {
    "keras.Model": "_call_has_training_arg _compile_config _compile_loss _distribute_strategy _loss_tracker",
    "keras.Layer": "_inbound_nodes _metrics _trainable _trainable_variables",
    "keras.Metric": "_fn _metrics",
    "keras.Optimizer": "_learning_rate _trainable_variables",
    "keras.Variable": "_value",
    "keras.callbacks.Callback": "_model",
    "keras.callbacks.TensorBoard": "_global_train_batch _global_test_batch",
    "keras.src.trainers.compile_utils.CompileLoss": "_flat_losses",
    "tensorflow.data.Dataset": "_variant_tensor_attr _seed _seed2 _reshuffle_each_iteration _buffer_size _batch_size "
    "_drop_remainder _count _rerandomize _impl _tensors",
    "tensorflow.python.data.ops.structured_function.StructuredFunctionWrapper": "_func",
    "tensorflow.errors.OpError": "_message",
    "tensorflow.Graph": "_functions _watched_variables",
    "tensorflow.Variable": "_unique_id",
}
"""The private attributes that only an instance has, by its class.

Making an instance would start TensorFlow before `vf.init`, so only tests check them.
"""


def missing_names() -> list[str]:
    missing = []
    for module, names in PRIVATE_NAMES.items():
        for name in names.split():
            try:
                reduce(getattr, name.split("."), importlib.import_module(module))
            except (ImportError, AttributeError):
                missing.append(f"{module}.{name}")
    return missing


def untested_versions() -> list[str]:
    versions = {name: importlib.import_module(name).__version__ for name in TESTED}
    return [
        f"{name} {versions[name]} (tested: {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]})"
        for name, (oldest, newest) in TESTED.items()
        if not oldest <= tuple(map(int, versions[name].split(".")[:2])) <= newest
    ]


def check_versions() -> None:
    """Raises if a framework is missing, or is untested and lacks a private name. Warns if it is merely untested."""
    for name in TESTED:
        if not importlib.util.find_spec(name):
            cure = "To train, install `virtualflow`, or `virtualflow-core[trainer]` beside your own TensorFlow."
            cure += " A PyTorch script has `import virtualflow.torch as vf` instead."
            raise ModuleNotFoundError(f"This needs {name}, which is not installed. {cure}", name=name)
    if untested := " and ".join(untested_versions()):
        if missing := missing_names():
            raise ImportError(f"VirtualFlow cannot run on {untested}. It misses: {', '.join(missing)}.")
        warnings.warn(
            f"VirtualFlow is not tested with {untested}, but found all that it needs. "
            "`virtualflow doctor` checks the results.",
            stacklevel=1,
        )
