"""KerasHub's tasks as its guides use them, at a tiny size."""

import string

import keras
import numpy as np
import pytest
import tensorflow as tf

import virtualflow as vf
from tests.trainer.tensorflow.keras.one_process_faults import Relay
from tests.trainer.tensorflow.keras.parity import assert_like_keras

pytestmark = pytest.mark.slow

SENTENCES = ["the quick brown fox", "i forgot my homework", "a", "call me ishmael", "it was a dark night"] * 2
SIZE = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 8, "max_sequence_length": 12}


@pytest.fixture
def hub():
    """Imports KerasHub only when one of these tests runs, since that takes seconds."""
    return pytest.importorskip("keras_hub")


def bert_tokenizer(hub):
    return hub.models.BertTokenizer(
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(SENTENCES).split()))]
    )


@pytest.mark.filterwarnings("ignore:Layer .* does not have a `quantize`")
def test_a_quantized_language_model_with_lora_learns_from_a_dataset_of_text(hub):
    def build():
        tokens = ["!", "<|endoftext|>", "Ġ", "th", *string.ascii_lowercase]
        tokenizer = hub.models.GPT2Tokenizer({token: index for index, token in enumerate(tokens)}, ["t h"])
        preprocessor = hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=12)
        model = hub.models.GPT2CausalLM(hub.models.GPT2Backbone(len(tokens), dropout=0, **SIZE), preprocessor)
        model.backbone.quantize("int8")
        model.backbone.enable_lora(rank=2)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer=keras.optimizers.SGD(5.0), loss=loss, weighted_metrics=["accuracy"])
        return model

    text = tf.data.Dataset.from_tensor_slices(SENTENCES).batch(4)
    model, _ = assert_like_keras(build, text, batch_size=None, virtual_nodes=2, tolerance=1e-4)
    assert all(np.any(weight) for weight in model.trainable_weights)


def test_a_classifier_takes_lists_of_sentences_and_labels(hub):
    def build():
        preprocessor = hub.models.BertTextClassifierPreprocessor(bert_tokenizer(hub), sequence_length=8)
        backbone = hub.models.BertBackbone(30, dropout=0, **SIZE)
        model = hub.models.BertTextClassifier(backbone, 2, preprocessor, dropout=0)
        model.compile(optimizer=keras.optimizers.SGD(0.1))
        return model

    labels = [0, 1, 1, 0, 1] * 2
    options = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0, "validation_data": (SENTENCES, labels)}
    keras.utils.set_random_seed(1)
    expected = (theirs := build()).fit(x=SENTENCES, y=labels, **options).history
    keras.utils.set_random_seed(1)
    history = vf.fit(ours := build(), x=SENTENCES, y=labels, virtual_nodes=3, **options).history
    np.testing.assert_allclose(history["val_loss"], expected["val_loss"], rtol=1e-4)
    np.testing.assert_allclose(vf.predict(ours, SENTENCES, verbose=0), theirs.predict(SENTENCES, verbose=0), atol=1e-4)


def test_a_preprocessor_that_masks_at_random_does_so_afresh_and_alike_on_a_newcomer(hub):
    def script():
        preprocessor = hub.models.BertMaskedLMPreprocessor(bert_tokenizer(hub), 8, mask_selection_length=2)
        model = hub.models.BertMaskedLM(hub.models.BertBackbone(30, dropout=0, **SIZE), preprocessor)
        model.compile(optimizer=keras.optimizers.SGD(0.0))
        return vf.fit(model, SENTENCES, batch_size=10, epochs=3, shuffle=False, virtual_nodes=2, verbose=0).history

    losses = Relay()(script)["loss"]
    assert len(set(losses)) == 3
    assert Relay(2)(script)["loss"] == losses
