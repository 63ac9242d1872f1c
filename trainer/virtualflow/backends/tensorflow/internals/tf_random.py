"""Intercepts the operations that `tf.random`, `tf.nn.dropout` and `tf.image.random_*` make."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import gen_image_ops, gen_random_ops

from virtualflow.backends.tensorflow.internals.patching import replaced

_MAKERS = {
    "RandomUniform": (gen_random_ops, gen_random_ops.random_uniform),
    "RandomUniformInt": (gen_random_ops, gen_random_ops.random_uniform_int),
    "RandomStandardNormal": (gen_random_ops, gen_random_ops.random_standard_normal),
    "TruncatedNormal": (gen_random_ops, gen_random_ops.truncated_normal),
    "RandomShuffle": (gen_random_ops, gen_random_ops.random_shuffle),
    "Multinomial": (gen_random_ops, gen_random_ops.multinomial),
    "RandomGamma": (gen_random_ops, gen_random_ops.random_gamma),
    "RandomPoissonV2": (gen_random_ops, gen_random_ops.random_poisson_v2),
    "SampleDistortedBoundingBoxV2": (gen_image_ops, gen_image_ops.sample_distorted_bounding_box_v2),
}

_IN_PLACE_OF_ZERO = 2**31 - 1

Draw = Callable[[str, int | None, dict[str, Any]], Any]


@contextmanager
def random_operations_offered(draw: Draw) -> Iterator[None]:
    """For all threads, `draw(type, op_seed, arguments)` stands for each random operation, unless it returns None.

    `op_seed` is the `seed=` that the script gave, if any. Assumes that TensorFlow looks each maker up in its module at
    every use, and that it counts off a seed in the graph just before it makes an operation that was given none.
    """
    counted: dict[tf.Graph, int] = {}

    def offer(kind: str, make: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        named = dict(inspect.signature(make).bind(*arguments, **options).arguments)
        graph = tf.compat.v1.get_default_graph()
        op_seed: int | None = (named.get("seed2") or 0) % _IN_PLACE_OF_ZERO
        if (count := random_seed._graph_to_seed_dict.get(graph, 0)) - 1 == op_seed and counted.get(graph) != count:
            op_seed, counted[graph] = None, count
        drawn = draw(kind, op_seed, {key: named[key] for key in named.keys() - {"seed", "seed2", "name"}})
        return make(*arguments, **options) if drawn is None else drawn

    with ExitStack() as stack:
        for kind, (module, make) in _MAKERS.items():
            stack.enter_context(replaced(module, make.__name__, partial(offer, kind, make)))
        yield
