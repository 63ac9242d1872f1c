"""Ordinary layers, losses and metrics are shown to treat rows separately, so their steps need no further exchange."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, metrics, ops

import virtualflow as vf
from benchmarks import workloads
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.parity import TOKENS, VALUES, X
from virtualflow.backends.tensorflow.data.sources import Data
from virtualflow.backends.tensorflow.keras.tracing.compilation import compiled_step
from virtualflow.backends.tensorflow.keras.tracing.prediction import Forward
from virtualflow.core.streams import Stream

pytestmark = pytest.mark.filterwarnings("ignore")

SEQUENCES, IMAGES, VOLUMES = (np.ones((32, *shape), "float32") for shape in ((6, 4), (8, 8, 3), (4, 4, 4, 2)))
LABELS = np.eye(3, dtype="float32")[np.arange(35) % 3]
HINGES = "Hinge", "SquaredHinge"  # They ask whether all the batch's labels are 0 or 1.
TEXTS = tf.constant(["a b", "c"] * 16)


def assert_row_wise(model, x, y, weights=None, kind="train"):
    """Traces the step for two nodes of 16 rows, and does not run it."""
    source = Data(x, y, weights).for_model(model).open(32, None, False, Stream((0,)), 2)
    step = compiled_step(model, kind, source, 2)
    rounds = [each for phase in step.phases if phase.nodes.rounds for each in phase.nodes.rounds.rounds]
    exchanged = [tensor for each in rounds for tensor in (*each.added, *(j.result for j in each.joined))]
    assert step.divided and not exchanged, [tensor.op.inputs[0].name for tensor in exchanged]


class Applying(keras.Model):
    """Applies each function to its input, and has a loss that depends on all their results."""

    def __init__(self, *functions):
        super().__init__()
        self.functions, self.scale = list(functions), self.add_weight(initializer="ones")
        self.compile("sgd", "mse")

    def call(self, x):
        outputs = keras.tree.flatten([function(x) for function in self.functions])
        means = [ops.mean(ops.cast(each, "float32"), list(range(1, len(each.shape)))) for each in outputs]
        return self.scale * sum(means)[:, None]


class Twice(layers.Layer):
    def __init__(self, layer, listed=False, **options):
        super().__init__()
        self.layer, self.listed, self.options = layer, listed, options

    def call(self, x):
        return self.layer([x, x], **self.options) if self.listed else self.layer(x, x, **self.options)


def masked(*following):
    return keras.Sequential([layers.Embedding(9, 4, mask_zero=True), *following])


MERGING = layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Concatenate
ACTIVATIONS = [name for name in dir(keras.activations) if name[0] != "_" and "serialize" not in name]

GROUPS = {
    "activations": lambda: (
        SEQUENCES,
        [layers.Activation(name) for name in ACTIVATIONS if name not in ("get", "threshold")],
    ),
    "core": lambda: (
        SEQUENCES,
        [
            layers.Dense(3),
            layers.EinsumDense("abc,cd->abd", (6, 2), bias_axes="d"),
            *(layers.PReLU(), layers.LeakyReLU(), layers.ELU(), layers.ReLU(6, 0.1, 0.2), layers.Softmax(1)),
            *(layers.Flatten(), layers.Reshape((-1, 2)), layers.Permute((2, 1)), layers.Masking()),
            keras.Sequential([layers.Flatten(), layers.RepeatVector(2)]),
            *(layers.Dropout(0.1), layers.SpatialDropout1D(0.1), layers.AlphaDropout(0.1)),
            *(layers.GaussianNoise(0.1), layers.GaussianDropout(0.1), layers.ActivityRegularization(0.1, 0.1)),
            *(Twice(kind(), listed=True) for kind in MERGING),
            Twice(layers.Dot(2, normalize=True), listed=True),
            layers.TimeDistributed(layers.Dense(2)),
        ],
    ),
    "normalization": lambda: (
        SEQUENCES,
        [
            *(layers.BatchNormalization(), layers.BatchNormalization(renorm=True), layers.LayerNormalization()),
            *(layers.LayerNormalization([1, 2]), layers.GroupNormalization(2), layers.RMSNormalization()),
            *(layers.UnitNormalization(), layers.SpectralNormalization(layers.Dense(2))),
        ],
    ),
    "sequences": lambda: (
        SEQUENCES,
        [
            *(layers.Conv1D(2, 2, padding="causal", dilation_rate=2), layers.SeparableConv1D(2, 2)),
            *(layers.DepthwiseConv1D(2), layers.Conv1DTranspose(2, 2, 2), layers.MaxPooling1D()),
            *(layers.AveragePooling1D(2), layers.GlobalMaxPooling1D(), layers.Cropping1D(), layers.UpSampling1D()),
            layers.ZeroPadding1D(),
        ],
    ),
    "images": lambda: (
        IMAGES,
        [
            *(layers.Conv2D(2, 3), layers.Conv2D(2, 3, dilation_rate=2), layers.Conv2D(3, 3, groups=3)),
            *(
                layers.DepthwiseConv2D(3, dilation_rate=2),
                layers.SeparableConv2D(2, 3),
                layers.Conv2DTranspose(2, 3, 2),
            ),
            *(layers.MaxPooling2D(), layers.AveragePooling2D(3, padding="same"), layers.GlobalAveragePooling2D()),
            *(layers.UpSampling2D(), layers.UpSampling2D(interpolation="bilinear"), layers.ZeroPadding2D()),
            *(layers.Cropping2D(1), layers.SpatialDropout2D(0.1), layers.AdaptiveAveragePooling2D(2)),
            lambda x: ops.image.extract_patches(x, 2),
            lambda x: ops.image.resize(x, (5, 5), antialias=True),
        ],
    ),
    "volumes": lambda: (
        VOLUMES,
        [layers.Conv3D(2, 2), layers.Conv3DTranspose(2, 2), layers.MaxPooling3D(), layers.UpSampling3D()],
    ),
    "augmentation": lambda: (
        IMAGES,
        [
            *(layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomZoom(0.1), layers.RandomCrop(4, 4)),
            *(layers.RandomTranslation(0.1, 0.1), layers.RandomContrast(0.1), layers.RandomBrightness(0.1)),
            *(layers.Rescaling(2), layers.Resizing(4, 4), layers.CenterCrop(4, 4), layers.RandomErasing()),
            keras.Sequential([keras.Input(IMAGES.shape[1:]), layers.Normalization(mean=0, variance=2)]),
            layers.Pipeline([layers.RandomGrayscale()]),
        ],
    ),
    "recurrent": lambda: (
        SEQUENCES,
        [
            layers.SimpleRNN(2, return_state=True),
            layers.GRU(2, dropout=0.1, recurrent_dropout=0.1, go_backwards=True),
            layers.LSTM(2, unroll=True),
            layers.RNN([layers.GRUCell(2), layers.LSTMCell(2)], return_sequences=True),
            keras.Sequential([layers.Reshape((6, 4, 1)), layers.ConvLSTM1D(2, 2)]),
        ],
    ),
    "attention": lambda: (
        SEQUENCES,
        [
            Twice(layers.MultiHeadAttention(2, 2), use_causal_mask=True),
            Twice(layers.MultiHeadAttention(2, 2, dropout=0.1), return_attention_scores=True),
            Twice(layers.GroupQueryAttention(2, 4, 2)),
            Twice(layers.Attention(dropout=0.1), listed=True, use_causal_mask=True),
            Twice(layers.AdditiveAttention(), listed=True),
        ],
    ),
    "masks": lambda: (
        TOKENS,
        [
            masked(layers.Bidirectional(layers.LSTM(2, return_sequences=True)), layers.GRU(2)),
            masked(layers.BatchNormalization(), layers.GlobalAveragePooling1D()),
            masked(Twice(layers.MultiHeadAttention(2, 2), use_causal_mask=True)),
            masked(layers.TimeDistributed(layers.Dense(2))),
        ],
    ),
    "categories": lambda: (
        TOKENS,
        [
            *(layers.CategoryEncoding(9), layers.IntegerLookup(vocabulary=[1, 2], output_mode="count")),
            *(layers.Hashing(4), layers.Discretization([2.0])),
        ],
    ),
    "text": lambda: (
        TEXTS,
        [
            layers.TextVectorization(vocabulary=["a"], output_sequence_length=3),
            layers.TextVectorization(vocabulary=["a"], output_mode="multi_hot"),
            layers.StringLookup(vocabulary=["c"], output_mode="one_hot"),
        ],
    ),
    "indexing": lambda: (
        SEQUENCES,
        [
            lambda x: x[:, -1, None, ::2],
            lambda x: ops.take_along_axis(x, ops.argmax(x, 1, keepdims=True), 1),
            lambda x: tf.gather_nd(x, tf.stack([tf.range(tf.shape(x)[0]), tf.argmax(x[..., 0], 1, tf.int32)], 1)),
            lambda x: ops.reshape(ops.reshape(x, (-1, 4)) ** 2, (-1, 6, 4)),
            lambda x: ops.concatenate([ops.tile(ops.ones((1, 1, 4)), (ops.shape(x)[0], 1, 1)), x], 1),
            lambda x: ops.concatenate([ops.repeat(ops.ones((1, 1, 4)), ops.shape(x)[0], 0), x], 1),
            lambda x: ops.repeat(x[..., None], 3, axis=-1),
            lambda x: ops.tensordot(x, ops.ones((4, 2)), 1),
            lambda x: [ops.sort(x), ops.top_k(x, 2)[0], ops.cumsum(x, 1), ops.roll(x, 1, 1), ops.flip(x, 2)],
            lambda x: [ops.std(x, 1), ops.logsumexp(x, 1), ops.norm(x, axis=1), ops.tril(x), ops.moveaxis(x, 1, 2)],
            lambda x: ops.cond(ops.shape(x)[1] > 2, lambda: x, lambda: -x),
        ],
    ),
    "ragged": lambda: (
        tf.ragged.constant([row[row > 0] for row in TOKENS]),
        [lambda x: x.to_tensor(shape=[None, 7]), layers.IntegerLookup(vocabulary=[1, 2], output_mode="multi_hot")],
    ),
    "sparse": lambda: (tf.sparse.from_dense(X), [layers.Dense(2), tf.sparse.to_dense]),
}
QUICK = "activations", "core", "normalization", "categories", "text", "indexing", "ragged", "sparse"


@pytest.mark.parametrize(
    "group", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in GROUPS]
)
def test_layers(group):
    x, functions = GROUPS[group]()
    assert_row_wise(Applying(*functions), x, np.ones((x.shape[0], 1)))


@pytest.mark.slow
def test_lengths_that_vary_from_batch_to_batch():
    tokens = keras.Input([None], dtype="int32")
    hidden = layers.Embedding(9, 4, mask_zero=True)(tokens)
    hidden = layers.MultiHeadAttention(2, 2)(
        hidden, layers.LSTM(4, return_sequences=True)(hidden), use_causal_mask=True
    )
    model = keras.Model(tokens, layers.Dense(9)(layers.LayerNormalization()(hidden)))
    model.compile("sgd", losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    data = tf.data.Dataset.from_tensor_slices(TOKENS).map(lambda row: (row[row > 0],) * 2).padded_batch(32)
    source = Data(data).open(None, None, False, Stream((0,)), 2)
    for kind in ("train", "test"):
        step = compiled_step(model, kind, source, 2)
        assert (step.divided, step.rounds) == (True, 0)
    assert Forward(model, Data(data).open(None, None, False, Stream((0,)), 2), 2).divided


def own_classes(module, base, *left_out):
    kinds = (kind for kind in vars(module).values() if isinstance(kind, type) and issubclass(kind, base))
    return [kind for kind in kinds if kind is not base and kind.__name__ not in left_out]


@pytest.mark.slow
def test_losses():
    across_rows = "Circle", "Dice", "Tversky", *HINGES
    kinds = own_classes(losses, keras.Loss, "CTC", "CategoricalGeneralizedCrossEntropy", *across_rows)
    inputs = keras.Input([5])
    model = keras.Model(inputs, [layers.Dense(3, "softmax")(inputs) for _ in kinds])
    model.compile("sgd", [kind() for kind in kinds])
    y = [LABELS.argmax(1) if "Sparse" in kind.__name__ else LABELS for kind in kinds]
    assert_row_wise(model, X, y, np.ones(35))


@pytest.mark.slow
def test_metrics():
    needs = {"At": (0.5,), "MeanIoU": (3,), "IoU": (3, [0])}
    kinds = own_classes(metrics, keras.Metric, "Mean", "Sum", "MeanMetricWrapper", "BinaryIoU", *HINGES)
    kinds = [kind for kind in kinds if "Sparse" not in kind.__name__]
    chosen = [kind(*next((v for k, v in needs.items() if k in kind.__name__), ())) for kind in kinds]
    chosen += [metrics.Precision(top_k=1, name="top"), metrics.BinaryIoU()]
    model = keras.Sequential([layers.Dense(3, "softmax")])
    model.compile(
        "sgd",
        "mse",
        metrics=chosen,
        weighted_metrics=["mae", metrics.AUC(name="weighted"), metrics.MeanIoU(3, name="iou")],
    )
    assert_row_wise(model, X, LABELS, np.ones((35, 1)), "test")


def test_sparse_metrics():
    model = keras.Sequential([layers.Embedding(9, 9)])
    chosen = [kind() for kind in own_classes(metrics, keras.Metric) if "Sparse" in kind.__name__]
    model.compile("sgd", losses.SparseCategoricalCrossentropy(True, ignore_class=0), metrics=chosen)
    assert_row_wise(model, TOKENS, TOKENS)


@pytest.mark.parametrize("name", quick_cases(["tiny", "cnn", "transformer"], 0))
def test_the_benchmarks_models(name):
    workload = workloads.load(name)
    assert_row_wise(workload.model, workload.x, workload.y)


@pytest.mark.parametrize("xla", quick_cases([False, True], 0))
def test_a_step_of_ones_own_that_joins_two_batches_and_penalizes_a_gradient(xla):
    class Critic(keras.Sequential):
        def train_step(self, data):
            real, rows = data[0], ops.shape(data[0])[0]
            labels = ops.concatenate([ops.ones((rows, 1)), ops.zeros((rows, 1))])
            with tf.GradientTape() as tape:
                with tf.GradientTape() as inner:
                    inner.watch(real)
                    scores = self(real)
                loss = losses.MeanSquaredError()(labels, self(ops.concatenate([real, -real])))
                loss += ops.mean(inner.gradient(scores, real) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    vf.init(xla=xla)
    model = Critic([layers.Dense(1, "tanh")])
    model.compile("sgd")
    assert_row_wise(model, X, VALUES)


SMALL = {"num_layers": 1, "hidden_dim": 8, "intermediate_dim": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("Bert", {"num_heads": 2}),
        ("GPT2", {"num_heads": 2}),
        ("Llama", {"num_query_heads": 2, "num_key_value_heads": 1}),
        ("Gemma", {"num_query_heads": 2, "num_key_value_heads": 1, "head_dim": 4}),
    ],
)
def test_keras_hubs_backbones(name, size):
    backbone = getattr(pytest.importorskip("keras_hub").models, f"{name}Backbone")(9, **SMALL, **size)
    assert_row_wise(Applying(backbone), dict.fromkeys(backbone.input, TOKENS), np.ones((35, 1)))


@pytest.mark.slow
def test_keras_hubs_resnet():
    backbone = pytest.importorskip("keras_hub").models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    assert_row_wise(Applying(backbone), IMAGES, np.ones((32, 1)))
