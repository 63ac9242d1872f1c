"""The lines that show progress in a log."""

from virtualflow.backends.tensorflow.keras.callbacks import display


def test_the_last_step_of_a_slow_epoch_is_printed_once(monkeypatch, capsys):
    monkeypatch.setattr(display, "_LINE_SECONDS", -1)
    lines = display.Lines(within_epochs=True)
    lines.set_params({"epochs": 1, "steps": 2})
    lines.on_epoch_begin(0)
    for batch in range(2):
        lines.on_train_batch_end(batch)
    lines.on_epoch_end(0)
    assert capsys.readouterr().out.splitlines() == ["Epoch 1/1 - step 1/2", "Epoch 1/1 - step 2/2"]


def test_an_epoch_of_unknown_length_is_expected_to_be_as_long_as_the_last(monkeypatch, capsys):
    monkeypatch.setattr(display, "_LINE_SECONDS", -1)
    lines = display.Lines(within_epochs=True)
    lines.set_params({"epochs": 2, "steps": None})
    for epoch, length in enumerate([2, 3]):
        lines.on_epoch_begin(epoch)
        for batch in range(length):
            lines.on_train_batch_end(batch)
        lines.on_epoch_end(epoch)
    shown = [line.split()[-1] for line in capsys.readouterr().out.splitlines()]
    assert shown == ["1/?", "2/?", "2/2", "1/2", "2/2", "3/?", "3/3"]
