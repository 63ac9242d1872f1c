import h5py
import numpy as np

from virtualflow.backends.tensorflow.internals import keras_saving


def datasets(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: found.update({name: item[()].tolist()} if hasattr(item, "shape") else {}))
    return found


def test_the_groups_hold_the_variables_themselves_without_the_skipped_optimizer(model):
    model.optimizer.build(model.weights)
    groups = keras_saving.weights_file_groups(model, skipped=[model.optimizer])
    assert [id(value) for group in groups.values() for value in group.values()] == list(map(id, model.weights))


def test_the_file_holds_what_save_weights_writes_and_keras_loads_it(model, tmp_path):
    model.optimizer.build(model.weights)
    model.save_weights(tmp_path / "keras.weights.h5")
    groups = keras_saving.weights_file_groups(model, skipped=[])
    arrays = {path: {key: np.asarray(value) for key, value in group.items()} for path, group in groups.items()}
    keras_saving.write_weights_file(tmp_path / "ours.weights.h5", arrays)
    assert datasets(tmp_path / "ours.weights.h5") == datasets(tmp_path / "keras.weights.h5")

    kernel, bias = model.get_weights()
    model.set_weights([kernel + 1, bias])
    model.load_weights(tmp_path / "ours.weights.h5")
    np.testing.assert_array_equal(model.get_weights()[0], kernel)


def test_only_urls_of_stores_are_remote():
    paths = "gs://bucket/a", "hdfs://host/a", "/data/a", "a"
    assert list(map(keras_saving.is_remote_path, paths)) == [True, True, False, False]
