"""What `torch.utils.data.get_worker_info` returns."""

from typing import Any

from torch.utils.data._utils import worker


def set_worker_info(number: int, count: int, seed: int, dataset: Any) -> None:
    """Makes this process one of `count` loader processes.

    It assumes that `get_worker_info` returns the global `_worker_info` of its module.
    """
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)
