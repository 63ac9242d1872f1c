"""How the core saves PyTorch's objects when a script keeps them in its variables."""

from collections.abc import Container
from typing import Any

import torch
from torch.utils import data

from virtualflow.backends.torch.data.loader import DataLoader
from virtualflow.backends.torch.loop.passes import Pass
from virtualflow.backends.torch.state import arrays
from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.state import savers
from virtualflow.core.state.savers import Saver

_HANDLES = (
    "torch.amp.autocast_mode",
    "torch.cuda.streams",
    "torch.profiler.profiler",
    "torch.utils.tensorboard.writer",
    "tokenizers",
    "transformers.tokenization_utils_base",
)
"""Their objects report, measure or convert. What they remember, such as a tokenizer's last padding, trains nothing."""


class _Tensor(Saver):
    types = (torch.Tensor,)
    kind = "torch tensor"
    is_array = True

    def save(self, value: Any, trained: Container[int]) -> Tree:
        if id(value) in trained or value.is_meta or torch.nn.parameter.is_lazy(value):
            return None
        return arrays.to_tree(value, copy=False)

    def restore(self, contents: Tree, old: Any) -> Any:
        if not arrays.fits(contents, old):
            return arrays.from_tree(contents)
        arrays.load_into(old, contents)
        return old

    def prerequisite(self, value: Any) -> str | None:
        """An optimizer may hold a tensor that is trained, so no new one can take its place."""
        return f"trained tensor of {tuple(value.shape)}" if value.requires_grad and value.is_leaf else None

    def hashed(self, value: Any, variables: bool) -> Any:
        is_left_out = value.is_meta or (isinstance(value, torch.nn.Parameter) and not variables)
        return "tensor" if is_left_out or torch.nn.parameter.is_lazy(value) else arrays.checksum(value)

    def searched(self, value: Any) -> list[Any]:
        return []


class _Generator(Saver):
    types = (torch.Generator,)
    kind = "torch generator"

    def save(self, value: Any, trained: Container[int]) -> Tree:
        return {"device": value.device.type, "state": value.get_state().numpy()}

    def restore(self, contents: Tree, old: Any) -> Any:
        generator = old if isinstance(old, torch.Generator) else torch.Generator(contents["device"])
        return generator.set_state(torch.tensor(contents["state"]))

    def hashed(self, value: Any, variables: bool) -> Any:
        return [value.get_state().numpy()]

    def is_generator(self, value: Any) -> bool:
        return True


class _Type(Saver):
    types = (torch.dtype,)
    kind = "torch type"
    restores_in_place = False

    def save(self, value: Any, trained: Container[int]) -> Tree:
        return str(value).removeprefix("torch.")

    def restore(self, contents: Tree, old: Any) -> Any:
        return getattr(torch, contents)


class _Device(Saver):
    """Leaves a device alone, because each worker has its own."""

    types = (torch.device,)


class _Optimizer(Saver):
    """Describes an optimizer, whose state dict would load into any other that has as many parameters."""

    types = (torch.optim.Optimizer,)

    def identity(self, value: Any) -> str:
        shapes = [[list(each.shape) for each in group["params"]] for group in value.param_groups]
        return f"{type(value).__name__} {codec.checksum(shapes)}"


class _Loader(Saver):
    """Describes a loader, or the one that an iterator reads. The position in it is saved elsewhere."""

    types = DataLoader, Pass

    def identity(self, value: Any) -> str:
        return f"DataLoader {codec.checksum((value.loader if isinstance(value, Pass) else value).fingerprint)}"

    def hashed(self, value: Any, variables: bool) -> Any:
        return [self.identity(value), value.state_dict() if isinstance(value, Pass) else None]


class _Data(Saver):
    """Leaves datasets and samplers alone, because a loader seeds or replays them."""

    types = data.Dataset, data.Sampler, data.DataLoader


def register() -> None:
    savers.register([_Tensor(), _Generator(), _Type(), _Device(), _Optimizer(), _Loader(), _Data()], packages=_HANDLES)
