"""Operations on many tensors in one call, which spares Python's and a GPU's overhead for each of them."""

from collections.abc import Sequence

import torch


def norms_of(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Returns each tensor's Euclidean norm. It assumes that `_foreach_norm` takes tensors of any mix of types."""
    return torch._foreach_norm(tensors) if tensors else ()
