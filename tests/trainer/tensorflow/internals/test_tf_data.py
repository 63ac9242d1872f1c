import tensorflow as tf

from virtualflow.backends.tensorflow.internals import tf_data


def test_a_cache_goes_to_the_renamed_file_and_one_in_memory_stays_there(monkeypatch, tmp_path):
    monkeypatch.setattr(tf.data.Dataset, "cache", tf.data.Dataset.cache)
    tf_data.rename_cache_files(lambda name: f"{name}-mine")

    for dataset in (tf.data.Dataset.range(3), tf.data.Dataset.range(6).map(lambda n: n).take(3)):
        assert list(dataset.cache()) == list(dataset.cache(str(tmp_path / "numbers"))) == [0, 1, 2]

    assert {path.name.split(".")[0] for path in tmp_path.iterdir()} == {"numbers-mine"}
