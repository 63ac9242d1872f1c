"""Shortens the errors that a running graph raises."""

import re

import tensorflow as tf

_OUR_FRAME = re.compile(r'^  File ".*/virtualflow/(core|backends)/.*\n+', re.MULTILINE)


def drop_our_frames(error: BaseException) -> None:
    """Removes our frames from the message, which lists the calls that made the failed operation.

    It assumes that an `OpError` keeps its message in `_message`, and that each frame there is one line.
    """
    if isinstance(error, tf.errors.OpError):
        error._message = _OUR_FRAME.sub("", error.message)
