"""One step in TensorFlow: the traced virtual node, the update, random streams, devices and stages."""
