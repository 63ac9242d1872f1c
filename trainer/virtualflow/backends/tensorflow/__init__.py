"""The back end for TensorFlow and Keras."""
