"""Private names of sparse tensors."""

import torch


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a sparse tensor's indices and values. It assumes that repeated indices are left as they are."""
    return tensor._indices(), tensor._values()
