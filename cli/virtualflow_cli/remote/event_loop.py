"""Runs coroutines for blocking code, on an event loop that has a thread of its own.

Unlike `asyncio.run`, this keeps connections open between calls, serves several threads, and works in a notebook, where
a loop is already running.
"""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

THREAD_NAME = "virtualflow-requests"
_starting = threading.RLock()


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Returns the coroutine's result. An interrupt of the wait, such as Ctrl-C, cancels the coroutine."""
    future = asyncio.run_coroutine_threadsafe(coroutine, _loop())
    try:
        return future.result()
    finally:
        future.cancel()


def iterate(items: AsyncGenerator[T, None]) -> Iterator[T]:
    """Yields what an asynchronous generator yields, which must not be None."""

    async def take() -> T | None:
        return await anext(items, None)

    # The event loop closes a generator that is dropped before its end.
    while (item := wait_for(take())) is not None:
        yield item


def clean_up(coroutine: Coroutine[Any, Any, None]) -> None:
    """Runs a coroutine for a finalizer, which the garbage collector may call on any thread, the loop's own too."""
    if threading.current_thread().name == THREAD_NAME:
        asyncio.run_coroutine_threadsafe(coroutine, _loop())
    else:
        wait_for(coroutine)


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _loop_of(os.getpid())  # A forked child has none of its parent's threads.


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=THREAD_NAME, daemon=True).start()
    return loop
