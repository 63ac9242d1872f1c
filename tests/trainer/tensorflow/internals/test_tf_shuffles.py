import tensorflow as tf

from virtualflow.backends.tensorflow.internals import tf_data, tf_shuffles


def passes(dataset, count=2):
    return [list(dataset.as_numpy_iterator()) for _ in range(count)]


def test_a_shuffle_keeps_its_desired_state_and_can_be_set_to_any_pass():
    tf_shuffles.expose_shuffle_seeds()
    numbers = tf.data.Dataset.range(9)
    expected = passes(tf.data.Dataset.shuffle.__wrapped__(numbers, 5, seed=1), 4)
    shuffled, other = numbers.shuffle(5, seed=1), numbers.shuffle(5, seed=1)
    assert passes(shuffled) == expected[:2]
    tf_shuffles.seeds_of(other).load(tf_shuffles.seeds_of(shuffled).save())
    assert passes(tf_shuffles.seeds_of(other).applied_to(numbers), 1) + passes(other, 1) == expected[2:]


def test_an_iterators_state_restores_its_place():
    dataset = tf.data.Dataset.range(9).map(lambda n: tf.numpy_function(lambda n: -n, [n], tf.int64)).prefetch(2)
    first, second = iter(dataset), iter(dataset)
    next(first)
    tf_data.restore_iterator(second, tf_data.iterator_state(first))
    assert list(second) == list(range(-1, -9, -1))


def test_a_pipelines_stages_tell_their_kinds_and_settings():
    def negate(n):
        return -n

    def call(n):
        return tf.numpy_function(negate, [n], tf.int64)

    random = tf.data.Dataset.random(1, rerandomize_each_iteration=True)
    dataset = random.map(call, 2).take(7).cache().batch(3, drop_remainder=True).prefetch(4)
    prefetch, batch, _, take, mapped, source = stages = tf_data.stages_in(dataset)
    assert list(map(tf_data.kind_of, stages)) == ["Prefetch", "Batch", "Cache", "Take", "ParallelMap", "Random"]
    assert (tf_data.buffer_size(prefetch), tf_data.batching(batch), tf_data.count_of(take)) == (4, (3, True), 7)
    assert tf_data.mapped_function(mapped) is call and tf_data.rerandomizes(source)
    lines = tf_data.stages_in(tf.data.TextLineDataset(tf.data.Dataset.from_tensor_slices(["a"]).shuffle(2)))
    assert "Shuffle" in map(tf_data.kind_of, lines) and tf_data.given_tensors(lines[-1]) == ["a"]
    [python] = tf_data.python_functions(tf_data.functions_of(mapped)[0].graph)
    assert python(2) == -2
