"""Fine-tunes a pretrained ResNet-18 from Hugging Face in two phases: first a new head, then everything.

The model is timm/resnet18.a1_in1k (Ross Wightman; Apache-2.0). The data is Fashion-MNIST (Xiao, Rasul and Vollgraf,
Zalando Research, 2017; MIT licence). It needs the packages in requirements/examples.txt.
"""

import argparse

import keras
import keras_hub
from keras import layers, ops

import virtualflow as vf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--examples", type=int, default=5000)
parser.add_argument("--epochs", type=int, default=3, help="epochs in each phase")
parser.add_argument("--size", type=int, default=64, help="width and height of the images that the network sees")
args = parser.parse_args()

vf.init(seed=0)
(x, y), (x_test, y_test) = (
    (x[: args.examples], y[: args.examples]) for x, y in keras.datasets.fashion_mnist.load_data()
)

backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
images = keras.Input((28, 28))
colour = layers.Resizing(args.size, args.size)(ops.repeat(images[..., None], 3, axis=-1))
# training=False keeps the pretrained batch-norm statistics, in both phases.
features = backbone(layers.Rescaling(1 / 58, offset=-2)(colour), training=False)
model = keras.Model(images, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(features)))

best = vf.output_dir() / "best.weights.h5"
keep_best = keras.callbacks.ModelCheckpoint(best, save_best_only=True, save_weights_only=True)
for trainable, learning_rate in ((False, 1e-3), (True, 2e-5)):
    backbone.trainable = trainable
    model.compile(keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = vf.fit(
        model, x, y, validation_split=0.1, epochs=args.epochs, batch_size=64, virtual_nodes=4, callbacks=[keep_best]
    )

model.load_weights(best)
_, accuracy = vf.evaluate(model, x_test, y_test, batch_size=64)
print(f"test accuracy: {accuracy:.4f}")
