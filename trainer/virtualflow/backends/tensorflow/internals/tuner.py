"""Moves the files of a KerasTuner search. Nothing here imports KerasTuner."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

Relocate = Callable[[str, bool], tuple[Path, Callable[[], None]] | None]
"""A function of a project's folder and of whether to overwrite it.

It returns None, or another folder and what to do after a search.
"""


def relocate_projects(keras_tuner: ModuleType, relocate: Relocate) -> None:
    """Lets `relocate` move the project of every later tuner.

    Assumes that a tuner and its oracle write only under `directory`/`project_name`.
    """
    base = keras_tuner.Tuner.__base__
    construct = base.__init__

    @functools.wraps(construct)
    def constructed(tuner: Any, *arguments: Any, **options: Any) -> None:
        call = inspect.signature(construct).bind(tuner, *arguments, **options)
        given = call.arguments
        project = f"{given.get('directory') or '.'}/{given.get('project_name') or 'untitled_project'}"
        if moved := relocate(project, bool(given.get("overwrite"))):
            given |= {"directory": str(moved[0].parent), "project_name": moved[0].name}
            end_search = tuner.on_search_end

            def on_search_end() -> None:
                end_search()
                moved[1]()

            tuner.on_search_end = on_search_end
        construct(*call.args, **call.kwargs)

    base.__init__ = constructed


def trial_file(callback: Any) -> Path | None:
    """Returns where the callback writes, if it is the one with which a tuner keeps a trial's best weights."""
    kind = type(callback)
    is_saver = kind.__name__ == "SaveBestEpoch" and kind.__module__.startswith("keras_tuner.")
    return Path(callback.filepath) if is_saver else None
