import tensorflow as tf
from tensorflow.python.autograph.pyct import loader

from virtualflow.backends.tensorflow.internals import tf_autograph


def test_generated_source_goes_into_the_folder_and_still_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "tempfile", loader.tempfile)
    tf_autograph.write_generated_source_in(str(tmp_path))

    @tf.function
    def absolute(x):
        return x if x > 0 else -x

    assert int(absolute(tf.constant(-2))) == 2
    assert list(tmp_path.glob("__autograph_generated_file*.py"))
