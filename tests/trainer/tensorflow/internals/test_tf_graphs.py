import tensorflow as tf
from tensorflow.python.eager import context

from virtualflow.backends.tensorflow.internals import tf_graphs


def trace(function, *specs):
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def test_operations_are_found_in_a_function_in_a_branch_in_a_loop():
    def body(x):
        return [tf.cond(x > 0, lambda: tf.function(lambda: tf.sin(x, name="deep"), autograph=False)(), lambda: x)]

    graph = trace(lambda x: tf.while_loop(lambda x: x > 1, body, [x]), tf.TensorSpec([])).graph
    assert ("Sin", "deep") in set(tf_graphs.nested_operations(graph))


def test_loops_give_their_counts_through_branches_but_not_through_a_function():
    def traced(x):
        outer = tf.compat.v1.get_default_graph()

        def counters():
            return tf_graphs.loop_counters(tf.compat.v1.get_default_graph(), outer)

        def in_function():
            assert counters() is None
            return x

        def inner_loop(_):
            return tf.map_fn(lambda _: tf.cond(x > 0, lambda: tf.stack(counters()), lambda: tf.range(2)), tf.range(2))

        assert counters() == []
        tf.function(in_function, autograph=False)()
        return tf.map_fn(inner_loop, tf.range(2))

    assert trace(traced, tf.TensorSpec([]))(1.0).numpy().tolist() == [[[0, 0], [1, 0]], [[0, 1], [1, 1]]]


def test_a_none_in_a_dataset_is_known_by_its_spec():
    specs = tf.data.Dataset.range(1).map(lambda x: (x, None)).element_spec
    assert list(map(tf_graphs.is_none_spec, specs)) == [False, True]


def test_an_operation_runs_where_it_is_placed_during_the_trace():
    def traced(x):
        result = tf.sin(x)
        tf_graphs.set_device(result.op, "/device:CPU:2")
        return result

    assert trace(traced, tf.TensorSpec([]))(tf.constant(1.0)).backing_device.endswith("CPU:2")


def test_variables_are_known_before_the_trace_ends():
    variables, seen = [tf.Variable(1.0), tf.Variable(2.0, trainable=False)], []

    def traced():
        total = variables[0] + variables[1]
        seen.extend(tf_graphs.variables_so_far(tf.compat.v1.get_default_graph()))
        return total

    trace(traced)
    assert sorted(map(id, seen)) == sorted(map(id, variables))


def test_a_function_can_be_called_on_another_variable_than_it_captured():
    captured, other = tf.Variable(1.0), tf.Variable(10.0)
    traced = trace(lambda x: x + captured, tf.TensorSpec([]))
    assert tf_graphs.call_with_captures(traced, [tf.constant(2.0)], [other.handle]) == 12


def test_a_traced_operation_can_be_run_at_once_or_copied_into_another_trace():
    operation = trace(lambda x: tf.cast(x, tf.int32), tf.TensorSpec([2])).outputs[0].op.inputs[0].op
    assert tf_graphs.evaluate(operation, [[1.5, 2.5]])[0].tolist() == [1, 2]
    assert trace(lambda: tf_graphs.copy_operation(operation, [tf.constant([3.5, 4.5])]))()[0].numpy().tolist() == [3, 4]


def test_an_inlined_function_leaves_its_own_operations_and_reads_the_same_variable():
    weight = tf.Variable(2.0)
    inner = trace(lambda x: tf.multiply(x, weight), tf.TensorSpec([]))
    outer = trace(lambda x: tf_graphs.inlined(inner, [x]), tf.TensorSpec([]))
    weight.assign(3.0)
    assert "Mul" in {operation.type for operation in outer.graph.get_operations()}
    assert outer(2.0)[0] == 6 and outer.variables[0] is weight


def test_an_operation_can_be_made_to_wait_for_a_later_one_and_only_effects_have_an_order_of_their_own():
    weight = tf.Variable(1.0)

    def traced(x):
        first, later = tf.sin(x), tf.cos(x)
        tf_graphs.run_after(first.op, later.op)
        weight.assign(weight + 1)
        return first

    operations = {operation.type: operation for operation in trace(traced, tf.TensorSpec([])).graph.get_operations()}
    assert operations["Cos"] in operations["Sin"].control_inputs
    assert [kind for kind, each in operations.items() if tf_graphs.has_own_order(each)] == ["AssignVariableOp"]


def test_a_function_that_is_never_inlined_is_still_a_call_when_its_caller_runs():
    inner = tf_graphs.never_inlined(tf.sin, [tf.TensorSpec(None)])
    outer = trace(lambda x: inner(x), tf.TensorSpec([]))
    tf.summary.trace_on()
    outer(1.0)
    [graphs, *_] = context.export_run_metadata().function_graphs
    tf.summary.trace_off()
    kinds = {node.op for graph in graphs.partition_graphs for node in graph.node}
    assert "PartitionedCall" in kinds and "Sin" not in kinds


def test_a_tape_records_an_operation_with_the_input_that_an_observer_gave_it():
    def traced(x, y):
        def swap(operation):
            if operation.type == "Square":
                tf_graphs.replace_input(operation, 0, y)

        with tf.GradientTape() as tape, tf_graphs.operations_observed(x.graph, swap):
            tape.watch([x, y])
            square = tf.square(x)
        return square, *tape.gradient(square, [x, y], unconnected_gradients="zero")

    results = trace(traced, tf.TensorSpec([]), tf.TensorSpec([]))(tf.constant(2.0), tf.constant(3.0))
    assert list(map(float, results)) == [9, 0, 6]


def test_a_branch_shows_its_functions_and_is_copied_with_them():
    first = trace(lambda x: tf.cond(x > 0, lambda: tf.sin(x), lambda: x), tf.TensorSpec([]))
    [branch] = (operation for operation in first.graph.get_operations() if operation.type == "StatelessIf")
    assert "Sin" in [operation.type for operation in tf_graphs.called_graph(branch, "then_branch").get_operations()]
    copied = trace(lambda x: tf_graphs.copy_operation(branch, [x < 0, x])[0], tf.TensorSpec([]))
    assert copied(tf.constant(-1.0)) == tf.sin(-1.0)
