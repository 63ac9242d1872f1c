import keras
import pytest

from virtualflow.backends.tensorflow.internals import keras_callbacks
from virtualflow.core.internals.attributes import restore_attribute


def test_keras_sets_the_attributes_that_each_worker_keeps_for_itself(model):
    stopping = keras.callbacks.EarlyStopping("loss", min_delta=0.5)
    stopping.set_model(model)
    stopping.set_params({"epochs": 1})
    stopping.on_epoch_end(0, {"loss": 1.0})
    own = {name: vars(stopping)[name] for name in keras_callbacks.PER_WORKER_ATTRIBUTES}
    assert own.keys() == {"params", "_model", "min_delta", "monitor_op"}
    assert (own["params"], own["_model"], abs(own["min_delta"])) == ({"epochs": 1}, model, 0.5)


def test_a_callback_goes_on_from_restored_attributes(model):
    stopping = keras.callbacks.EarlyStopping("loss", patience=3)
    stopping.set_model(model)
    model.stop_training = False
    for name, value in {"best": 0.1, "wait": 2}.items():
        restore_attribute(stopping, name, value)
    stopping.on_epoch_end(5, {"loss": 1.0})
    assert model.stop_training


@pytest.mark.parametrize("role", ["train", "test"])
def test_tensorboard_counts_batches_on_from_the_count_that_is_set(role, tmp_path):
    pytest.importorskip("tensorboard")
    board = keras.callbacks.TensorBoard(tmp_path)
    before = dict(vars(board))
    keras_callbacks.set_batch_count(board, role, 41)
    [counter] = [name for name, value in vars(board).items() if value != before[name]]
    getattr(board, f"on_{role}_batch_begin")(0)
    assert vars(board)[counter] == 42


@pytest.mark.parametrize("name", ["best.keras", "best.weights.h5"])
def test_a_model_checkpoint_writes_only_through_the_redirection(name, model, tmp_path):
    callback = keras.callbacks.ModelCheckpoint(tmp_path / name, save_weights_only=name.endswith(".h5"))
    callback.set_model(model)
    paths = []
    with keras_callbacks.saves_redirected(callback, model, lambda path, **options: paths.append(str(path))):
        callback.on_epoch_end(0, {"loss": 1.0})
    assert (paths, list(tmp_path.iterdir())) == ([str(tmp_path / name)], [])


def test_csv_rows_are_what_the_logger_would_write(model, tmp_path):
    epochs = [(0, {"loss": 2.0, "mae": 1.5}), (1, {"loss": 1.0, "mae": 0.5})]
    plain, ours = (keras.callbacks.CSVLogger(tmp_path / name) for name in ("plain.csv", "ours.csv"))
    for logger in (plain, ours):
        logger.set_model(model)
    plain.on_train_begin()
    for epoch in epochs:
        plain.on_epoch_end(*epoch)
    plain.on_train_end()

    keras_callbacks.csv_row(ours, True, 0, {"of_an_earlier_fit": 1.0})
    keras_callbacks.forget_csv_columns(ours)
    text = "".join(keras_callbacks.csv_row(ours, epoch == 0, epoch, logs) for epoch, logs in epochs)

    assert text.encode() == (tmp_path / "plain.csv").read_bytes()
    assert not (tmp_path / "ours.csv").exists()
