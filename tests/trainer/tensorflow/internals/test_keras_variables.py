import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals import keras_variables


class Recording(keras.StatelessScope):
    """Answers each read with `read(variable)`, and notes reads and writes."""

    def __init__(self, read=keras_variables.stored_value):
        super().__init__()
        self.read, self.accesses = read, []

    def get_current_value(self, variable):
        self.accesses.append(("read", variable))
        return self.read(variable)

    def add_update(self, update):
        self.accesses.append(("write", update[0]))


def test_reads_and_writes_go_through_the_innermost_scope_and_leave_the_stored_value():
    variable = keras.Variable(1.0)
    with keras.StatelessScope(), Recording(lambda variable: tf.constant(7.0)) as scope:
        assert keras_variables.current_scope() is scope
        assert variable.value == 7
        variable.assign(3.0)
        assert keras_variables.stored_value(variable).numpy() == 1
    assert [kind for kind, _ in scope.accesses] == ["read", "write"]
    assert keras_variables.current_scope() is None


def test_a_variable_made_in_a_scope_during_a_trace_gets_its_value_outside_both():
    seen = []

    def traced():
        with keras.StatelessScope() as scope:
            variable = keras.Variable("ones", shape=[2])
            seen.append(keras_variables.stored_value(variable))
            assert keras_variables.current_scope() is scope

    tf.compat.v1.wrap_function(traced, [])
    assert isinstance(seen[0], tf.Variable) and seen[0].numpy().tolist() == [1, 1]


def test_a_tape_finds_a_variable_behind_a_value_that_stands_for_it():
    def read(variable):
        stored = keras_variables.stored_value(variable)
        return keras_variables.standing_for(stored, stored + 2)

    variable = keras.Variable(1.0)

    @tf.function(autograph=False)
    def gradient():
        with Recording(read):
            with tf.GradientTape() as tape:
                square = keras.ops.square(variable)
            return tape.gradient(square, [variable])[0]

    assert gradient() == 2 * 3


def test_each_draw_reads_a_seed_and_then_writes_it_once():
    generator = keras.random.SeedGenerator(5)
    keras_variables.global_seeds()
    for seed in (generator, None):
        with Recording() as scope:
            keras.random.normal([1], seed=seed)
        kinds = [kind for kind, _ in scope.accesses]
        assert kinds[0] == "read" and kinds.index("write") == len(kinds) - 1
        assert all(keras_variables.is_seed(variable) for _, variable in scope.accesses)
    assert generator.state.numpy().tolist() == [5, 0] and not keras_variables.is_seed(keras.Variable(1))


def test_an_optimizer_still_knows_a_variable_whose_storage_has_moved():
    variable, optimizer = keras.Variable(1.0), keras.optimizers.SGD(1.0, momentum=0.5)
    optimizer.build([variable])
    with tf.device("CPU:1"):
        keras_variables.replace_storage(variable, tf.constant(5.0))
    optimizer.apply([tf.constant(2.0)], [variable])
    assert variable.value.device.endswith("CPU:1") and variable.numpy() == 3
