"""The names of the `virtualflow` package, once the installed TensorFlow and Keras are known to have what they need."""

# ruff: noqa: E402, F401
from virtualflow.backends.tensorflow.internals import versions

versions.check_versions()

import keras

from virtualflow.backends.tensorflow import savers
from virtualflow.backends.tensorflow.data.examples import Examples
from virtualflow.backends.tensorflow.data.tfrecords import TFRecords
from virtualflow.backends.tensorflow.internals.tf_errors import drop_our_frames
from virtualflow.backends.tensorflow.keras.callbacks import searches
from virtualflow.backends.tensorflow.keras.fit import fit
from virtualflow.backends.tensorflow.keras.inference import evaluate, predict
from virtualflow.backends.tensorflow.keras.tracing.custom_steps import apply_gradients
from virtualflow.backends.tensorflow.keras.train import train
from virtualflow.backends.tensorflow.keras.variables import digest
from virtualflow.backends.tensorflow.startup import init
from virtualflow.core import tracebacks
from virtualflow.core.folders import output_dir, scratch_dir
from virtualflow.core.runtime import is_chief, worker_id
from virtualflow.core.script_state import track

init = tracebacks.with_short_tracebacks(init)
fit = tracebacks.with_short_tracebacks(fit)
train = tracebacks.with_short_tracebacks(train)
evaluate = tracebacks.with_short_tracebacks(evaluate)
predict = tracebacks.with_short_tracebacks(predict)
tracebacks.frameworks.append(
    tracebacks.Framework({"tensorflow", "keras"}, keras.config.is_traceback_filtering_enabled, drop_our_frames)
)
savers.register()
searches.keep_apart()
