from tests.trainer.tensorflow.keras.one_process_faults import fresh_runtime  # noqa: F401
