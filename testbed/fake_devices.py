"""Makes TensorFlow take the CPU for two devices."""

import faults
import tensorflow as tf


def split_the_cpu_in_two():
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def pretend_to_have_two_gpus():
    """Splits the CPU in two, and notes where each virtual node's weights and results are."""
    split_the_cpu_in_two()
    call = tf.raw_ops.StatefulPartitionedCall

    def noting(args, **options):
        results = call(args=args, **options)
        weights = {
            argument.device[-5:] for argument in args if tf.is_tensor(argument) and argument.dtype == tf.resource
        }
        if weights:
            faults.note("place", [*weights, *{result.backing_device[-5:] for result in results}])
        return results

    tf.raw_ops.StatefulPartitionedCall = noting
