"""The kinds of data that Keras accepts, as tables and readers for the core's sources.

A new kind of data gets a file here, with a `Table` or a `Reader` as `core.data` describes, and a branch in `sources`,
which picks one for the arguments of `fit`, `evaluate` and `predict`.

- `arrays` and `examples` have the tables. `tfrecords` is a sequence for `examples` to read.
- `py_dataset` and `tf_dataset` have the readers, and `converter` makes Keras's leaves of Python's batches.
- `deferred_maps`, `map_functions`, `decoder` and `tf_obstacles` take a `tf.data` pipeline apart for its reader.
- `preprocessed` wraps any source in a model's own preprocessor.
"""
