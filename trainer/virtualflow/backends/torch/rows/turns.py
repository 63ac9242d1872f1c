"""Running a worker's nodes in turns, so that each can stop in the middle of its forward or backward pass.

Each node has a thread, and only one thread runs at a time. Greenlets would not do: PyTorch keeps the grad mode,
autocast, its modes and the backward pass under way by thread, and greenlets would share them.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import torch

from virtualflow.backends.torch.internals.autograd import marks
from virtualflow.backends.torch.internals.modules import buffers_of
from virtualflow.backends.torch.step.buffers import SMALL
from virtualflow.backends.torch.step.nodes import NodeContext, refusal

T = TypeVar("T")

# It starts a thread only if none is idle. They are kept, since PyTorch's caches of kernels belong to a thread too.
_threads = ThreadPoolExecutor(1 << 16, thread_name_prefix="virtualflow-node")


class _Abandoned(BaseException):
    """Unwinds a node whose step is over. This is not an `Exception`, so that users' handlers let it through."""


class BufferCopies:
    """Lets each node change the modules' small buffers without the others seeing that."""

    def __init__(self, modules: Mapping[str, torch.nn.Module]) -> None:
        tables = [buffers_of(module) for module in modules.values()]
        self._places = [
            (table, key)
            for table in tables
            for key, each in table.items()
            if each is not None and each.numel() <= SMALL
        ]
        self.originals = self.read()

    def new(self) -> list[torch.Tensor]:
        copies = {id(each): each.clone() for each in self.originals}
        return [copies[id(each)] for each in self.originals]

    def read(self) -> list[Any]:
        return [table[key] for table, key in self._places]

    def install(self, buffers: list[torch.Tensor]) -> None:
        for (table, key), buffer in zip(self._places, buffers, strict=True):
            table[key] = buffer

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Surrounds a node's turn, which must not write into the originals."""
        before = marks(self.originals)
        yield
        for (_, key), old, new in zip(self._places, before, marks(self.originals), strict=True):
            if old != new:
                raise refusal(
                    f"The function changes the buffer {key} through a variable of its own, which all virtual nodes "
                    "would share. Take the buffer from its module within the function."
                )


Owners = dict[int, tuple[weakref.ref[torch.Tensor], "Owner"]]


class Owner:
    """Marks the tensors that come from one node's rows, and refuses to let that node use another's."""

    def __init__(self, owners: Owners, inputs: Iterable[torch.Tensor]) -> None:
        self._owners = owners
        self._mark(inputs)

    def note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        is_owned = False
        for argument in (*args, *kwargs.values()):
            for each in argument if type(argument) in (list, tuple) else [argument]:
                if (entry := self._owners.get(id(each))) and entry[0]() is each:
                    is_owned = True
                    if entry[1] is not self:
                        raise refusal(
                            "The function passes tensors through an object that all virtual nodes share, such as a "
                            "list that a hook fills. Its nodes take turns, and would get each other's. Make that "
                            "object within the function."
                        )
        if is_owned:  # A call such as `weight.to(rows)` may return a shared tensor as it is.
            made = result if isinstance(result, tuple) else [result]
            self._mark(each for each in made if not any(each is argument for argument in args))

    def _mark(self, values: Iterable[Any]) -> None:
        self._owners |= {id(each): (weakref.ref(each), self) for each in values if isinstance(each, torch.Tensor)}


class Turns(Generic[T]):
    """One node's run. `work` gets a function with which it hands over a message, and waits for the answer."""

    def __init__(self, work: Callable[[Callable[[Any], Any]], T], context: NodeContext, copies: BufferCopies) -> None:
        self.buffers = copies.new()
        self.result: T | None = None
        self._work, self._context, self._copies = work, context, copies
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._outbox: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._generators: Any = None
        self._is_waiting = False

    def advance(self, answer: Any = None) -> Any:
        """Runs the node until its next message, and returns that. It returns None at the end, or raises its error."""
        with self._copies.untouched():
            self._copies.install(self.buffers)
            torch.clear_autocast_cache()  # All threads share it, so a node would use another's casts of the weights.
            if self._is_waiting:
                self._context.set_states(self._generators)
                self._inbox.put(answer)
            else:
                _threads.submit(self._run, _settings_of_thread())
            try:
                message, error = self._outbox.get()
            finally:
                self.buffers, self._generators = self._copies.read(), self._context.states()
                self._copies.install(self._copies.originals)
                self._is_waiting = True
            self._is_waiting = message is not None
            torch.clear_autocast_cache()
        if error:
            raise error
        return message

    def abandon(self) -> None:
        """Ends the thread's work, wherever it waits."""
        while self._is_waiting:
            self._inbox.put(_Abandoned)
            self._is_waiting = self._outbox.get()[0] is not None

    def _run(self, settings: Callable[[], ExitStack]) -> None:
        try:
            with settings():
                self.result = self._work(self._wait)
        except BaseException as error:
            self._outbox.put((None, error))
        else:
            self._outbox.put((None, None))

    def _wait(self, message: Any) -> Any:
        self._outbox.put((message, None))
        if (answer := self._inbox.get()) is _Abandoned:
            raise _Abandoned
        return answer


def _settings_of_thread() -> Callable[[], ExitStack]:
    """Returns what gives another thread this one's settings of PyTorch."""
    casts = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    has_gradients, device, threads = torch.is_grad_enabled(), torch.get_default_device(), torch.get_num_threads()

    def enter() -> ExitStack:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        stack = ExitStack()
        stack.enter_context(torch.set_grad_enabled(has_gradients))
        # A GPU's backward passes would otherwise share one thread, which the first node to wait would hold.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if stream:
            torch.cuda.set_device(stream.device)
            stack.enter_context(torch.cuda.stream(stream))
        if device.type != "cpu":
            stack.enter_context(device)
        for kind, dtype in casts.items():
            stack.enter_context(torch.autocast(kind, dtype))
        return stack

    return enter
