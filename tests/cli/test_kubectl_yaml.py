import io

import pytest
import yaml

from virtualflow_cli import kubectl_yaml

# These are the values that kubectl 1.32 prints for the words, with `kubectl label --local -f - a=b -o json`.
VALUES = {
    **{"y": True, "N": False, "yes": True, "OFF": False, "~": None, "": None},
    **{"1e-3": 0.001, "1e3": 1000, "-.5": -0.5, "2.0": 2, "1_000": 1000, ".5_5": 0.55},
    **{"0644": 420, "0o17": 15, "08": 8, "0X1F": 31, "0b11": 3},
    **{word: word for word in ("12:30", "2030-01-01", "=", "<<", "oN", "1e999", "1.2.3", "0x_", "._5", "--rate")},
}


@pytest.mark.parametrize("word", VALUES)
def test_a_word_without_quotes_is_read_as_kubectl_reads_it(word):
    assert repr(kubectl_yaml.load_all(f"a: {word}".encode())) == repr([{"a": VALUES[word]}])


def test_text_that_is_written_is_read_back_as_text():
    kubectl_yaml.dump_all([list(VALUES)], written := io.StringIO())

    assert kubectl_yaml.load_all(written.getvalue().encode()) == [list(VALUES)]
    assert yaml.safe_load(written.getvalue()) == list(VALUES)
