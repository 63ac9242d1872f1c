"""Operations on many tensors in one call, which spares Python's and a GPU's overhead for each of them."""

from collections.abc import Sequence

import torch


def flatten(tensors: Sequence[torch.Tensor], copy: bool) -> torch.Tensor:
    """Returns the elements as one vector, in row-major order. Without `copy`, that of one tensor may be a view."""
    vector = torch._C._nn.flatten_dense_tensors(tensors)
    return vector.clone() if copy and len(tensors) == 1 else vector


def unflatten(vector: torch.Tensor, forms: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Undoes `flatten`. It assumes that only the shapes of the `forms` are read, so that they may be meta tensors."""
    return torch._C._nn.unflatten_dense_tensors(vector, forms)


def norms_of(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Returns each tensor's Euclidean norm. It assumes that `_foreach_norm` takes tensors of any mix of types."""
    return torch._foreach_norm(tensors) if tensors else ()
