"""Running one virtual node of a `vf.backward` again after its step, so that a standby can time itself."""

import contextlib
import copy
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from virtualflow.backends.torch.step.step import Step
from virtualflow.core import runtime
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.task import Group

Notes = MutableMapping[str, Any]


def dry_run_of(
    make_step: Callable[[Group, Notes], Step], add_up: Callable[[Step, Notes], object], notes: Notes
) -> Callable[[], None]:
    """Returns what runs the first node under the autocast that is now in effect. It deposits nothing."""
    casts = [(kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]

    def run() -> None:
        own = copy.deepcopy(notes)
        # Out of its place in the loop the function may fail. The standby then seems quick, and its group times it.
        with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
            for kind, dtype in casts:
                stack.enter_context(torch.autocast(kind, dtype))
            add_up(stack.enter_context(make_step(SoloGroup(1, runtime.current().executor), own)), own)
        runtime.current().executor.finish()  # The standby times this.

    return run
