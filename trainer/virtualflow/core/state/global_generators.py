"""The state of Python's and NumPy's global random generators."""

import random

import numpy as np

from virtualflow.core.codec import Tree
from virtualflow.core.streams import GLOBAL_GENERATORS


class GlobalGenerators:
    """Saves and loads `random` and `numpy.random` as they are now. During a call, its callbacks draw from them."""

    def save(self) -> Tree:
        with GLOBAL_GENERATORS:
            version, words, spare = random.getstate()
            return {"python": (version, np.array(words, np.uint32), spare), "numpy": np.random.get_state(legacy=False)}

    def load(self, saved: Tree) -> None:
        version, words, spare = saved["python"]
        with GLOBAL_GENERATORS:
            random.setstate((version, tuple(words.tolist()), spare))
            np.random.set_state(saved["numpy"])
