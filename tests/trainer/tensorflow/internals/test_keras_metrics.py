import keras

from virtualflow.backends.tensorflow.internals import keras_metrics


class Outer(keras.Metric):
    def __init__(self):
        super().__init__(name="outer")
        self.own = self.add_variable((), "zeros")
        self.inner = keras.metrics.Sum(name="inner")


def test_each_compile_makes_a_new_tracker_of_the_loss(model):
    first = keras_metrics.loss_tracker(model)
    model.compile("sgd", "mse")
    assert isinstance(first, keras.metrics.Mean) and first.name == "loss"
    assert keras_metrics.loss_tracker(model) not in (None, first)


def test_all_metrics_are_found_in_the_order_that_checkpoints_rely_on(rows):
    class Hiding(keras.Sequential):
        metrics = ()

    layer = keras.layers.Dense(2)
    layer.outer = Outer()
    model = Hiding([layer])
    model.compile("sgd", "mse", metrics=["mae"])
    model.compute_metrics(*rows, model(rows[0]))

    names = [metric.name for metric in keras_metrics.all_metrics(model)]
    assert names == ["loss", "compile_metrics", "outer", "mae", "inner"]


def test_the_logs_hold_the_very_tensor_that_a_metric_returned(model):
    seen = []
    with keras_metrics.results_observed(keras_metrics.loss_tracker(model), seen.append):
        logs = model.compute_metrics(None, keras.ops.ones([1, 2]), keras.ops.ones([1, 2]))
    assert len(seen) == 1 and logs["loss"] is seen[0]
