"""Tensors as trees that the codec can store, and back. This is part of the checkpoint format.

A dense tensor is a dict whose first key names its type, and holds its elements. Those of a type that NumPy lacks, such
as bfloat16, are unsigned integers with the same bits.
"""

from typing import Any

import numpy as np
import torch

from virtualflow.backends.torch.internals.sparse import sparse_parts
from virtualflow.core import codec
from virtualflow.core.codec import Tree

_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


def to_tree(tensor: torch.Tensor, copy: bool = True) -> Tree:
    """Without `copy`, the tree may share the tensor's memory."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        sparse = tensor if tensor.is_sparse else tensor.to_sparse_coo()
        parts = [to_tree(part, copy) for part in sparse_parts(sparse)]
        layout = str(tensor.layout).removeprefix("torch.")
        return {"sparse": parts, "shape": list(tensor.shape), "coalesced": sparse.is_coalesced(), "layout": layout}
    tree: dict[str, Any] = {str(tensor.dtype).removeprefix("torch."): elements(tensor, copy)}
    if tensor.device.type != "cpu":
        tree["device"] = tensor.device.type
    if not tensor.is_contiguous():  # The order in memory decides the order of a sum, and so its bits.
        tree["order"] = list(tensor.dim_order())
    return tree


def elements(tensor: torch.Tensor, copy: bool) -> np.ndarray:
    """Returns a dense tensor's elements, in row-major order."""
    host = tensor.detach().resolve_conj().to("cpu", copy=copy, memory_format=torch.contiguous_format).contiguous()
    is_known = hasattr(np, str(host.dtype).removeprefix("torch.")) or host.dtype == torch.bool
    array: np.ndarray = (host if is_known else host.view(_BITS[host.element_size()])).numpy()
    return array


def from_tree(tree: Tree, device: torch.device | None = None) -> torch.Tensor:
    """Returns a new tensor, by default on a device of the kind that the saved one was on, if this worker has one."""
    if "sparse" in tree:
        parts = (from_tree(part, device) for part in tree["sparse"])
        sparse = torch.sparse_coo_tensor(*parts, tree["shape"], is_coalesced=tree["coalesced"], check_invariants=False)
        return sparse if tree["layout"] == "sparse_coo" else sparse.to_sparse(layout=getattr(torch, tree["layout"]))
    source = _on_host(tree)
    place = device or ("cuda" if tree.get("device") == "cuda" and torch.cuda.is_available() else "cpu")
    order = tree.get("order", range(source.dim()))
    return torch.empty_permuted(source.shape, list(order), dtype=source.dtype, device=place).copy_(source)


def fits(tree: Tree, tensor: object) -> bool:
    """Returns whether `load_into` can take the tensor."""
    if "sparse" in tree or not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return False
    kind, array = next(iter(tree.items()))
    return getattr(torch, kind) == tensor.dtype and tuple(array.shape) == tuple(tensor.shape)


def load_into(tensor: torch.Tensor, tree: Tree) -> None:
    target = tensor.detach()
    # The elements of an expanded tensor share their memory, and PyTorch refuses to write such a one.
    index = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    with torch.inference_mode(target.is_inference()):
        target[index].copy_(_on_host(tree)[index])


def checksum(tensor: torch.Tensor) -> str:
    """Returns a checksum of the elements, which does not depend on their device."""
    return codec.checksum(elements(tensor if tensor.layout == torch.strided else tensor.to_dense(), copy=False))


def _on_host(tree: Tree) -> torch.Tensor:
    kind, array = next(iter(tree.items()))
    return torch.from_numpy(np.require(np.asarray(array), requirements=["C", "A", "W"])).view(getattr(torch, kind))
