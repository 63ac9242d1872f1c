"""The memory that TensorFlow loses when an exchange of 40 MB is aborted midway, with our buckets and without.

python -m benchmarks.leak
"""

import contextlib
import multiprocessing
import os
import random
import threading
from typing import Any

import psutil

from testbed.ports import free_port

ELEMENTS = 10_000_000
WARM_UPS = 6
ABORTS = 40


def member(rank: int, ports: list[int], barrier: Any) -> None:
    import tensorflow as tf

    from virtualflow.engines import exchange
    from virtualflow.engines.collectives import CollectiveEngine
    from virtualflow.errors import EngineError
    from virtualflow.plan.mapping import Mapping
    from virtualflow.worker.mesh import Endpoint

    engine = CollectiveEngine(rank, ports[rank], on_hang=lambda: os._exit(1))
    members = [Endpoint(worker, "127.0.0.1", port) for worker, port in enumerate(ports)]
    gradient, chance, number = tf.ones([ELEMENTS]), random.Random(0), 0
    for name, bucket in (("in buckets", exchange.BUCKET_ELEMENTS), ("whole", 2 * ELEMENTS)):
        exchange.BUCKET_ELEMENTS, sizes = bucket, []
        for _ in range(WARM_UPS + ABORTS):
            engine.form(number := number + 1, members)
            barrier.wait(60)
            ours = exchange.Exchange(engine, Mapping([1, 1]), rank, lambda: None)
            ours.check()
            abort = threading.Timer(chance.uniform(0.05, 0.2), engine.abort, [number])
            abort.start()
            with contextlib.suppress(EngineError):
                while True:
                    ours.sum([[gradient]], ())
            abort.join()
            barrier.wait(60)
            sizes.append(psutil.Process().memory_info().rss / 1e6)
        print(f"member {rank}, {name}: {(sizes[-1] - sizes[WARM_UPS - 1]) / ABORTS:.1f} MB an abort", flush=True)
    os._exit(0)  # TensorFlow would wait for the aborted transfers.


if __name__ == "__main__":
    spawning = multiprocessing.get_context("spawn")
    shared = [free_port(), free_port()], spawning.Barrier(2)
    processes = [spawning.Process(target=member, args=(rank, *shared)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
