"""The names of the `virtualflow` package, once the installed TensorFlow and Keras are known to have what they need."""

# ruff: noqa: E402, F401
from virtualflow.compat import versions

versions.check_versions()

from virtualflow.data.examples import Examples
from virtualflow.data.tfrecords import TFRecords
from virtualflow.keras import searches
from virtualflow.keras.custom_steps import apply_gradients
from virtualflow.keras.fit import fit
from virtualflow.keras.inference import evaluate, predict
from virtualflow.keras.script_state import track
from virtualflow.keras.state import digest
from virtualflow.keras.train import train
from virtualflow.runtime import init, is_chief, output_dir, scratch_dir, worker_id

searches.keep_apart()
