"""The back end for TensorFlow and Keras."""

from virtualflow.core.own_code import note_generated_files

note_generated_files("__autograph_generated")
