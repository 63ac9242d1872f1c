from tests.trainer.tensorflow.keras.lives import fresh_runtime  # noqa: F401
