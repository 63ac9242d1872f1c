"""Describes each workload's data apart from its model, so that contenders without TensorFlow can use it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Shape:
    """Describes a workload's examples and batches, and makes random data for it."""

    example: tuple[int, ...]
    batch_size: int
    steps: int
    """This many steps make one turn, which should last a second or two."""
    tokens: int | None = None

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(0)
        shape = (self.batch_size * self.steps, *self.example)
        x = random.integers(0, self.tokens, shape, "int32") if self.tokens else random.random(shape, "float32")
        return x, random.integers(0, 10, len(x))


SHAPES = {
    "tiny": Shape((16,), 32, 1024),
    "cnn": Shape((28, 28, 1), 256, 6),
    "all-conv": Shape((28, 28, 1), 384, 6),
    "wide-cnn": Shape((96, 96, 1), 256, 2),
    "transformer": Shape((64,), 64, 6, tokens=2000),
    "deep-transformer": Shape((64,), 32, 4, tokens=2000),
    "sleeping": Shape((16,), 32, 4),
    "mlp-3m": Shape((512,), 256, 8),
    "mlp-5m": Shape((512,), 256, 8),
    "mlp-25m": Shape((512,), 256, 2),
    "mlp-25m-lora": Shape((512,), 256, 2),
    "mlp-25m-head": Shape((512,), 256, 2),
    "mlp-40m": Shape((512,), 32, 64),
    "mlp-50m": Shape((512,), 256, 2),
    "mlp-100m": Shape((512,), 256, 2),
    "embedding": Shape((16,), 1024, 4, tokens=500_000),
    "embedding-sgd": Shape((16,), 1024, 16, tokens=500_000),
}
