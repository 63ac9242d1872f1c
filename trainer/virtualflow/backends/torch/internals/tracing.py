"""Private names with which a function's operations are traced, and its autograd graph is read."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map"]

_SHORTCUTS = {
    "transformers.masking_utils": {
        "_ignore_causal_mask_sdpa",
        "_ignore_bidirectional_mask_sdpa",
        "_can_skip_bidirectional_mask_xpu",
        "create_recurrent_attention_mask",
        "find_packed_sequence_indices",
        "flash_attention_mask",
    },
    "transformers.modeling_attn_mask_utils": {"_ignore_causal_mask_sdpa", "_prepare_4d_attention_mask_for_sdpa"},
    "transformers.modeling_utils": {"warn_if_padding_and_no_attention_mask"},
    "torch.distributions.distribution": {"__init__", "_validate_sample"},
}


def operation_name(operation: Any) -> str:
    """Returns an ATen operation's name without its overload. That of any other begins with its namespace."""
    return str(operation._schema.name).removeprefix("aten::")


def bind(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Returns all of an operation's arguments by name, and those whose elements it writes, as its `_schema` says."""
    named, written = {}, []
    for position, formal in enumerate(operation._schema.arguments):
        named[formal.name] = args[position] if position < len(args) else kwargs.get(formal.name, formal.default_value)
        if formal.alias_info and formal.alias_info.is_write and torch.Tag.inplace_view not in operation.tags:
            written.append(named[formal.name])
    return named, written


def is_shortcut(frame: FrameType) -> bool:
    """Returns whether this code of a library looks at values only to skip needless work, to warn or to raise."""
    return frame.f_code.co_name in _SHORTCUTS.get(frame.f_globals.get("__name__", ""), ())


def is_compiled(frame: FrameType) -> bool:
    """Returns whether this is the frame through which code that `torch.compile` has wrapped is entered."""
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"] == "torch._dynamo.eval_frame"


def has_own_backward(frame: FrameType) -> bool:
    """Returns whether what this frame calls is differentiated by other code, or run again in the backward pass."""
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    return place in (("torch.autograd.function", "apply"), ("torch.utils.checkpoint", "checkpoint"))


def adds_hooks(frame: FrameType) -> bool:
    """Returns whether this frame reads a tensor's `grad_fn` to put hooks on it, as `register_backward_hook` needs."""
    return frame.f_globals.get("__name__") == "torch.nn.modules.module"


def caller_of_mode() -> FrameType:
    """Is called by a mode's `__torch_function__`, and returns the frame that has called the public function.

    It assumes that a function written in Python reaches the mode through `handle_torch_function`.
    """
    frame = sys._getframe(2)
    if frame.f_code.co_name == "handle_torch_function" and frame.f_back and frame.f_back.f_back:
        return frame.f_back.f_back
    return frame


def uncompiled() -> AbstractContextManager[Any]:
    """Makes compiled code run as plain Python. Nothing can have been compiled unless `torch._dynamo` is imported."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Keeps the compiler from taking up a function, and what that calls, when it is called between two graphs.

    It assumes that the compiler still traces through the function where compiled code calls it.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def graph_nodes(tensor: torch.Tensor) -> Iterator[Any]:
    """Yields the nodes of a tensor's autograd graph, the nearest first."""
    nodes: list[Any] = [tensor.grad_fn] if tensor.grad_fn else []
    seen: set[Any] = {None}
    for node in nodes:
        yield node
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


def token_count(loss: torch.Tensor) -> tuple[torch.Tensor, int] | None:
    """Returns the divisor of the nearest `nll_loss` in the graph, and the number of its targets.

    It assumes that the operation's node saves both for the backward pass, and has one of the names in `_nll_node`.
    """
    node = _nll_node(loss)
    return node and (node._saved_total_weight, node._saved_target.numel())


def has_token_count(loss: torch.Tensor) -> bool:
    return _nll_node(loss) is not None


def has_module_hooks(loss: torch.Tensor) -> bool:
    """Returns whether a module's backward hook will run, which PyTorch arranges with a node of the name below."""
    return any(type(node).__name__ == "BackwardHookFunctionBackward" for node in graph_nodes(loss))


def _nll_node(loss: torch.Tensor) -> Any:
    names = "NllLossBackward0", "NllLoss2DBackward0"
    return next((node for node in graph_nodes(loss) if type(node).__name__ in names), None)


def custom_backwards(loss: torch.Tensor) -> Iterator[tuple[str, Callable[..., Any], list[torch.Tensor]]]:
    """Yields each custom autograd function in the graph: its name, its backward pass, and zeros to call that with.

    It assumes that the node knows its class as `_forward_cls`, and the forms of its outputs as `_input_metadata`.
    """
    for node in graph_nodes(loss):
        if isinstance(node, BackwardCFunction):
            custom: Any = node
            if custom._forward_cls.__module__ != "torch.utils.checkpoint":
                forms = custom._input_metadata
                zeros = [torch.zeros(form.shape, dtype=form.dtype, device=loss.device) for form in forms]
                yield custom._forward_cls.__name__, custom.apply, zeros


@contextmanager
def attributes_restored(on_setting: Callable[[], None]) -> Iterator[None]:
    """Undoes all assignments to attributes of modules. `on_setting` is told of each new value that is no tensor.

    It assumes that an assignment ends up in the module's own dict, or in one of the three that are named below.
    """
    assign, missing = torch.nn.Module.__setattr__, object()
    before: dict[tuple[int, str], list[tuple[dict[str, Any], Any]]] = {}

    def noting(module: torch.nn.Module, name: str, value: Any) -> None:
        # A module that is made meanwhile, as in `nn.MSELoss()(a, b)`, keeps its attributes.
        if sys._getframe(1).f_code.co_name != "__init__":
            tables = [vars(module), *(vars(module).get(each, {}) for each in ("_buffers", "_parameters", "_modules"))]
            before.setdefault((id(module), name), [(table, table.get(name, missing)) for table in tables])
            if not isinstance(value, torch.Tensor) and vars(module).get(name, missing) is not value:
                on_setting()
        assign(module, name, value)

    torch.nn.Module.__setattr__ = noting
    try:
        yield
    finally:
        torch.nn.Module.__setattr__ = assign
        for (_, name), entries in before.items():
            for table, value in entries:
                if value is missing:
                    table.pop(name, None)
                else:
                    table[name] = value
