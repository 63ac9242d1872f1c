"""Changes to `tf.data`."""

import functools
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def rename_cache_files(rename: Callable[[str], str]) -> None:
    """From now on. Assumes that no subclass overrides `Dataset.cache`. A name that is a tensor stays as it is."""
    cache = tf.data.Dataset.cache

    @functools.wraps(cache)
    def renamed(self: tf.data.Dataset, filename: Any = "", name: str | None = None) -> tf.data.Dataset:
        is_file = isinstance(filename, str | bytes) and filename
        return cache(self, rename(os.fsdecode(filename)) if is_file else filename, name)

    tf.data.Dataset.cache = renamed
