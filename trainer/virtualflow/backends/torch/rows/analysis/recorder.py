"""Recording a run of a function: its calls of public functions, and the ATen operations within each."""

import inspect
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from virtualflow.backends.torch.internals import tracing
from virtualflow.backends.torch.internals.tracing import tree_leaves
from virtualflow.backends.torch.rows.analysis import lengths
from virtualflow.backends.torch.rows.analysis.function_rules import FUNCTIONS, PARAMETERS
from virtualflow.backends.torch.rows.analysis.trace import Call, Comparison, Op, Ref, Trace
from virtualflow.backends.torch.rows.division import Places
from virtualflow.backends.torch.step.nodes import refusal
from virtualflow.core.own_code import innermost_line, is_own_file

_LEAKS = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "__reduce_ex__", "__deepcopy__"}
_LEAKS |= {"apply_", "map_"}
"""These give other code the values, with no ATen operation."""
_SIZES = {"size", "shape", "__len__", "numel", "nelement"}
_PRINTING = {"__repr__", "__format__"}
_MASKING = {"index": "indices", "index_put": "indices", "index_put_": "indices", "masked_select": "mask"}
_PLAIN = Ref | int | float | complex | str | torch.dtype | None
_TAGS = "pointwise", "nondeterministic_seeded", "dynamic_output_shape"


class Recorder:
    """Makes a `Trace`. It holds no tensor of the run, so that memory is freed as it is without it."""

    def __init__(self) -> None:
        self.trace = Trace()
        self._tensors: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._storages: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._views: dict[tuple[Any, ...], int] = {}
        self._varying: set[int] = set()
        """The storages whose values depend on the batch or on random numbers."""
        self._count = 0
        self._places = Places()
        self._call: Call | None = None
        self._is_muted = self._has_masked = False
        self._undo: list[Callable[[], object]] = []
        self._tell = partial(_tell, weakref.ref(self))

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _Functions(self), _Operations(self):
            yield

    def undo(self) -> None:
        """Puts back what the run has written into tensors that it did not make, and what it has drawn."""
        while self._undo:
            self._undo.pop()()

    def living_storages(self) -> set[int]:
        return {number for storage, number in self._storages.values() if storage() is not None}

    def storage_number(self, tensor: torch.Tensor) -> int | None:
        """Returns the number of the tensor's storage, or None if the run has not used that."""
        return _look_up(self._storages, _storage_of(tensor))

    def note_inputs(self, tensors: list[torch.Tensor]) -> None:
        self.trace.inputs = self._refs(tensors, True)
        self._varying.update(ref.storage for ref in self.trace.inputs)

    def note(self, name: str, tag: str, **args: Any) -> None:
        """Records something that no operation shows."""
        with self._muted():
            self._add(Op(name, self.describe(args), tags=frozenset([tag])))

    def note_comparison(self, caller: FrameType, difference: float) -> None:
        if not self._call and not self._is_muted:
            line, is_own = innermost_line(traceback.walk_stack(caller)), is_own_file(caller.f_code.co_filename)
            place = Comparison(self._places.next("comparison", caller), line or "", is_own)
            self.trace.comparisons[place] = [difference]

    def describe(self, value: Any, is_new: bool = False) -> Any:
        """Returns a value in the form in which two runs can be compared."""
        if isinstance(value, torch.Tensor):
            return self._ref(value, is_new)
        if isinstance(value, lengths.Length):
            return int(value)
        if isinstance(value, list | tuple):
            return [self.describe(each, is_new) for each in value]
        if isinstance(value, dict):
            return {key: self.describe(each, is_new) for key, each in value.items()}
        return value if isinstance(value, _PLAIN) else type(value).__name__

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Any:
        """Runs and records a public function."""
        if self._call or self._is_muted:
            return function(*args, **kwargs)
        name = function.__name__
        if name == "__get__":
            name = getattr(function.__self__, "__name__", name)
        if name == "backward":
            raise refusal(
                "The function calls backward(), but it runs once for each virtual node and must leave .grad alone. "
                "Return the loss instead, and take any other gradient with torch.autograd.grad."
            )
        if name in _PRINTING:
            with self._muted():
                return function(*args, **kwargs)
        call = self._call = Call(name, self._places.next(name, caller), "", [])
        try:
            result = self._run(call, function, args, kwargs, caller)
            if call.ops:
                call.args = [
                    self.describe(each) if isinstance(each, torch.Tensor | int | float) else 0 for each in args
                ]
                call.outputs = self._refs(result)
                self._append(call, caller)
        finally:
            self._call = None
        return result

    def operation(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs and records an ATen operation."""
        if self._is_muted:
            return operation(*args, **kwargs)
        with self._muted():
            name = tracing.operation_name(operation)
            named, written = tracing.bind(operation, args, kwargs)
            tags = {tag for tag in _TAGS if getattr(torch.Tag, tag) in operation.tags}
            if name == "lift_fresh":
                # A tensor from Python's data is a constant only if both runs have the same values in it.
                values = args[0].detach().cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()
                shared = not args[0].untyped_storage().resizable()  # NumPy owns the memory.
                self._add(Op("tensor", {"values": zlib.crc32(values)}, [self._ref(args[0], not shared)]))
                return operation(*args, **kwargs)
            op = Op(name, self.describe(named), written=self._refs(written))
            self._keep(written, named.get("generator"))
            masks = filter(_is_mask, tree_leaves(named[_MASKING[name]])) if name in _MASKING else ()
            if any(self._ref(mask).storage in self._varying for mask in masks):
                result = self._select_all(name, operation, args, kwargs)
            else:
                result = operation(*args, **kwargs)
            op.outputs = self._refs(result, True)
            if isinstance(result, int | float | complex) and name not in ("is_same_size", "_fused_sdp_choice"):
                tags.add("leak")
            op.tags = frozenset(tags - {"dynamic_output_shape"} if name == "index" and not self._has_masked else tags)
            self._add(op)
            return result

    def _run(self, call: Call, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Any:
        name = call.name
        if name in FUNCTIONS:
            return self._run_as_one(name, function, args, kwargs, caller)
        if name in _LEAKS:
            self.note(name, "leak", of=args[0])
        elif name == "register_hook" or (name == "grad_fn" and _may_add_hooks(caller)):
            self.note(name, "hook", of=args[0])
        elif name in _SIZES and self._has_masked:
            self.note(name, "size", of=args[0], dim=args[1] if args[1:] else kwargs.get("dim"))
        elif name in ("__getitem__", "__setitem__") and isinstance(args[1], tuple):
            self.note(name, "bounds", of=args[0], ends=_slice_ends(args[0].dim(), args[1]))
        elif name == "grad" and function is torch.autograd.grad:
            self.note(name, "gradient", of=args[0])
        elif name in ("requires_grad_", "__set__") and isinstance(args[0], torch.nn.Parameter):
            self.trace.flags.add("sets attributes")
        result = function(*args, **kwargs)
        return lengths.watched(result, self._tell) if name in _SIZES else result

    def _run_as_one(
        self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
    ) -> Any:
        if inspect.isfunction(function):
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            named = dict(bound.arguments)
        else:
            named = dict(zip(PARAMETERS.get(name, ()), args, strict=False)) | kwargs
        if name == "batch_norm":
            named["synchronized"] = caller.f_code.co_qualname == "SyncBatchNorm.forward"
        with self._muted():
            op = Op(name, self.describe(named), tags=frozenset(["function"]))
            self._keep([named.get("running_mean"), named.get("running_var")], None)
            result = function(*args, **kwargs)
            op.outputs = self._refs(result, True)
        self._add(op)
        return result

    def _select_all(self, name: str, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an operation as if its masks were all true, so that no shape in the trace depends on values."""
        self._has_masked = True
        masks = tracing.tree_map(lambda each: torch.ones_like(each) if _is_mask(each) else each, args[1])
        result = operation(args[0], masks, *args[2:], **kwargs)
        # What the real mask leaves out may be invalid, as a label of -1 is.
        return result if name.startswith("index_put") else result.zero_()

    def _keep(self, written: list[Any], generator: torch.Generator | None) -> None:
        if generator is not None:
            self._undo.append(partial(generator.set_state, generator.get_state()))
        for tensor in tree_leaves(written):
            if isinstance(tensor, torch.Tensor) and self._ref(tensor).storage in self.trace.outside:
                alias = tensor.data
                self._undo.append(partial(alias.copy_, alias.clone()))

    def _add(self, op: Op) -> None:
        read = {each.storage for each in tree_leaves(op.args) if isinstance(each, Ref)}
        if read & self._varying or "nondeterministic_seeded" in op.tags:
            self._varying.update(ref.storage for ref in (*op.outputs, *op.written))
        if self._call:
            self._call.ops.append(op)
        else:
            self._append(Call(op.name, "", "", [], ops=[op], outputs=op.outputs), inspect.currentframe())

    def _append(self, call: Call, caller: FrameType | None) -> None:
        stack = list(traceback.walk_stack(caller))
        call.line = innermost_line(stack) or ""
        call.is_shortcut = any(tracing.is_shortcut(frame) for frame, _ in stack[:3])
        call.in_backward = "custom backward" in self.trace.flags
        call.compiled = any(tracing.is_compiled(frame) for frame, _ in stack)
        call.has_own_backward = any(tracing.has_own_backward(frame) for frame, _ in stack)
        self.trace.calls.append(call)

    @contextmanager
    def _muted(self) -> Iterator[None]:
        before, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = before

    def _refs(self, value: Any, is_new: bool = False) -> list[Ref]:
        return [self._ref(each, is_new) for each in tree_leaves(value) if isinstance(each, torch.Tensor)]

    def _ref(self, tensor: torch.Tensor, is_new: bool = False) -> Ref:
        """Describes a tensor. `is_new` says that an operation has just returned it."""
        memory = _storage_of(tensor)
        if (storage := _look_up(self._storages, memory)) is None:
            storage = self._number(self._storages, memory)
            if not is_new:
                self.trace.outside.add(storage)
        shape = tuple(tensor.shape)
        view = storage, tensor.dtype, shape, memory is tensor or (tensor.stride(), tensor.storage_offset())
        if (number := _look_up(self._tensors, tensor)) is None:
            # PyTorch makes some aliases with no operation, as for `data` and for saved tensors.
            number = self._number(self._tensors, tensor, None if is_new else self._views.get(view))
        self._views[view] = number
        return Ref(number, storage, shape, tensor.dtype, tensor.requires_grad)

    def _number(self, table: dict[int, tuple[weakref.ref[Any], int]], thing: Any, known: int | None = None) -> int:
        self._count += 1
        table[id(thing)] = weakref.ref(thing), known or self._count
        return known or self._count


def _tell(recorder: weakref.ref[Recorder], caller: FrameType, difference: float) -> None:
    """A library's cache may keep a `Length`, which must not keep its recorder."""
    if living := recorder():
        living.note_comparison(caller, difference)


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.call(func, args, kwargs or {}, tracing.caller_of_mode())


class _Operations(tracing.TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.operation(func, args, kwargs or {})


def _may_add_hooks(reader_of_grad_fn: FrameType) -> bool:
    return tracing.adds_hooks(reader_of_grad_fn) or is_own_file(reader_of_grad_fn.f_code.co_filename)


def _storage_of(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor


def _look_up(table: dict[int, tuple[weakref.ref[Any], int]], thing: Any) -> int | None:
    entry = table.get(id(thing))
    return entry[1] if entry and entry[0]() is thing else None


def _is_mask(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.bool, torch.uint8)


def _slice_ends(rank: int, index: tuple[Any, ...]) -> dict[int, int]:
    """Returns where an index's slices end, by axis. PyTorch runs no operation for a slice that takes everything."""
    widths = [0 if each is None or each is ... else each.dim() if _is_mask(each) else 1 for each in index]
    ends, axis = {}, 0
    for each, width in zip(index, widths, strict=True):
        if isinstance(each, slice) and isinstance(each.stop, int):
            ends[axis] = each.stop
        axis += rank - sum(widths) if each is ... else width
    return ends
