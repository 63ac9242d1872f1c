import tensorflow as tf

from virtualflow.compat import tf_graphs


def trace(function, *specs):
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def test_operations_are_found_in_a_function_in_a_branch_in_a_loop():
    def body(x):
        return [tf.cond(x > 0, lambda: tf.function(lambda: tf.sin(x, name="deep"), autograph=False)(), lambda: x)]

    graph = trace(lambda x: tf.while_loop(lambda x: x > 1, body, [x]), tf.TensorSpec([])).graph
    assert ("Sin", "deep") in set(tf_graphs.nested_operations(graph))


def test_branches_are_told_from_loops_and_nested_functions():
    answers = {}

    def traced(x):
        outer = tf.compat.v1.get_default_graph()

        def note(place):
            answers[place] = tf_graphs.only_branches_between(tf.compat.v1.get_default_graph(), outer)
            return x

        def in_branch(function):
            return tf.cond(x > 0, function, lambda: x)

        note("top")
        in_branch(lambda: in_branch(lambda: note("two branches")))
        tf.while_loop(lambda x: x > 1, lambda x: [in_branch(lambda: note("branch in a loop"))], [x])
        tf.function(lambda: note("function"), autograph=False)()

    trace(traced, tf.TensorSpec([]))
    assert answers == {"top": True, "two branches": True, "branch in a loop": False, "function": False}


def test_the_functions_of_all_datasets_that_feed_one_are_found():
    numbers = tf.data.Dataset.from_tensor_slices([1.0])
    dataset = tf.data.Dataset.zip(numbers.map(tf.sin), numbers.filter(lambda x: tf.cos(x) > 0)).batch(2)
    types = {operation.type for graph in tf_graphs.dataset_graphs(dataset) for operation in graph.get_operations()}
    assert types >= {"Sin", "Cos"}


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
