"""What a job's output folder says, in a form that is equal for two runs of one script."""

import tensorflow as tf


def contents(folder):
    """TensorBoard's files bear a time and a host in their names, so their points stand in their place."""
    files, points = {}, []
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        if "tfevents" in path.name:
            events = tf.compat.v1.train.summary_iterator(str(path))
            values = ((event.step, value) for event in events for value in event.summary.value)
            points += [(path.parent.name, step, value.tag, value.tensor.tensor_content) for step, value in values]
        else:
            files[str(path.relative_to(folder))] = None if path.name.endswith(".h5") else path.read_bytes()
    return files, sorted(points)
