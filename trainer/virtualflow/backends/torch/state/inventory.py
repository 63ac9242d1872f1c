"""What a `vf.epochs` call trains: the objects in its `state`, and those that its loop uses without saying so."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils import data

from virtualflow.backends.torch.internals.modules import COMPILED_PREFIX
from virtualflow.core.errors import FatalError
from virtualflow.core.state.carried_state import REASON
from virtualflow.core.state.flat_values import restores_in_place
from virtualflow.core.state.outside_variables import Reach


class Inventory:
    """Sorts the objects by how they are saved, and names them as the script does, in the same way on every worker."""

    def __init__(self, state: Sequence[Any], reach: Reach) -> None:
        self._reach, self._names = reach, set[str]()
        named = {id(each): (self._name(each), each) for each in state}
        declared = dict(named.values())
        found = {
            self._name(value): value
            for name, value in reach.values.values()
            if id(value) not in named and _is_trained(value) and self._stays(name)
        }
        everything = declared | found
        self.models: dict[str, Module] = _outermost({n: v for n, v in declared.items() if isinstance(v, Module)})
        """The modules in `state`, which the digest covers and `virtualflow export` writes."""
        self.optimizers = {name: each for name, each in everything.items() if isinstance(each, Optimizer)}
        self.modules: dict[str, Module] = {}
        self.parameters: dict[str, torch.Tensor] = {}
        self._gather(declared)
        self.declared = {*self.modules, *self.parameters, *declared}
        """The names of those things that are in `state`. Others may exist on some workers only, such as the chief."""
        self._gather(found)
        self.loaders = self._reached(data.DataLoader)
        self.datasets = dict(self._datasets())
        """The datasets and the samplers."""
        self.objects = {f"{name} (in state)": each for name, each in declared.items() if not _is_trained(each)}
        """The rest of `state`, which is saved with the script's variables."""
        for each in self.objects.values():
            if not restores_in_place(each):
                raise FatalError(
                    f"state holds a {type(each).__name__}, which cannot be restored in place. It takes modules, "
                    "optimizers, tensors, generators, lists, dicts, plain objects, and objects with state_dict() and "
                    "load_state_dict(). A variable that holds a plain value is carried without being named."
                )
        self.schedulers = self._reached(torch.optim.lr_scheduler.LRScheduler)
        self._structure = self._present_structure()

    @property
    def held(self) -> dict[str, Any]:
        """The objects that are not saved with the script's variables, by names that all workers know."""
        buffers = {
            f"{name}.{key}": b for name, each in self.modules.items() for key, b in each.named_buffers("", False)
        }
        kinds = self.modules, self.parameters, buffers, self.optimizers, self.loaders, self.datasets
        return {f"{number} {name}": each for number, kind in enumerate(kinds) for name, each in kind.items()}

    def check_structure(self, line: str) -> None:
        """Raises `FatalError` if the loop has added or replaced a module or a parameter, which a newcomer lacks."""
        known = set(map(id, self.parameters.values()))
        changed = [name for name, ids in self._present_structure().items() if ids != self._structure[name]]
        changed += [
            name for name, each in self.optimizers.items() if not known.issuperset(map(id, parameters_of(each)))
        ]
        if changed:
            raise FatalError(
                f"{line}: The loop gives {changed[0]} other parameters or submodules, which a worker that joins or "
                "resumes the job would not have. Make them before the loop, or end it there and begin another "
                "vf.epochs().",
                REASON,
            )

    def _present_structure(self) -> dict[str, list[int]]:
        return {
            name: list(map(id, (*each.parameters(recurse=False), *each.children())))
            for name, each in self.modules.items()
        }

    def _gather(self, roots: dict[str, Any]) -> None:
        seen = set(map(id, (*self.modules.values(), *self.parameters.values())))

        def add(table: dict[str, Any], name: str, value: Any) -> None:
            if id(value) not in seen:
                seen.add(id(value))
                name = name.replace(COMPILED_PREFIX, "")
                table[name if name not in table else f"{name} ({len(table)})"] = value

        for root, module in _outermost({n: v for n, v in roots.items() if isinstance(v, Module)}).items():
            for name, each in module.named_modules(prefix=root):
                add(self.modules, name, each)
            for name, each in module.named_parameters(prefix=root):
                if torch.nn.parameter.is_lazy(each):
                    raise FatalError(f"{name} has no shape yet. Run one batch through the model before vf.epochs().")
                add(self.parameters, name, each)
        for root, each in roots.items():
            if isinstance(each, torch.Tensor) and _is_trained(each):
                add(self.parameters, root, each)
        for root, each in roots.items():
            for index, parameter in enumerate(parameters_of(each) if isinstance(each, Optimizer) else ()):
                add(self.parameters, f"parameter {index} of {root}", parameter)

    def _datasets(self) -> Iterator[tuple[str, Any]]:
        yield from self._reached(data.Dataset).items()
        yield from self._reached(data.Sampler).items()
        for name, each in self.loaders.items():
            inner = getattr(each.batch_sampler, "sampler", each.sampler)
            samplers = {f"{name}.sampler": inner, f"{name}.batch_sampler": each.batch_sampler}
            yield from ((key, its) for key, its in samplers.items() if isinstance(its, data.Sampler))
            while (each := vars(each).get("dataset")) is not None and hasattr(each, "__dict__"):
                name += ".dataset"
                yield name, each

    def _reached(self, kind: type) -> dict[str, Any]:
        found = ((name, each) for name, each in self._reach.values.values() if issubclass(type(each), kind))
        return {name or f"{type(each).__name__} {index}": each for index, (name, each) in enumerate(found)}

    def _stays(self, name: str) -> bool:
        """A variable that the loop assigns, such as a copy of the best model, is saved as a variable."""
        return name.partition(".")[0] not in self._reach.written

    def _name(self, value: object) -> str:
        name = first = self._reach.values.get(id(value), ("",))[0].strip(".") or type(value).__name__
        while name in self._names:
            name = f"{first}_{len(self._names)}" if name == first else f"{name}_"
        self._names.add(name)
        return name


def unpacked(state: Sequence[Any]) -> list[Any]:
    """Adds the modules and optimizers that its lists and dicts hold. It leaves out loaders, whose places are kept."""
    held = (each.values() if isinstance(each, dict) else each for each in state if isinstance(each, list | dict))
    everything = [*state, *(item for items in held for item in items if _is_trained(item))]
    return [each for each in everything if not isinstance(each, data.DataLoader)]


def _is_trained(value: Any) -> bool:
    kind = type(value)
    is_leaf = issubclass(kind, torch.Tensor) and value.requires_grad and value.is_leaf
    return is_leaf or issubclass(kind, Module | Optimizer | torch.nn.Parameter)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _outermost(modules: dict[str, Module]) -> dict[str, Module]:
    inner = {id(each) for module in modules.values() for each in module.modules() if each is not module}
    return {name: module for name, module in modules.items() if id(module) not in inner}
