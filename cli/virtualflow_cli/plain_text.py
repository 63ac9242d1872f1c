"""Makes users' text safe to show, so that a terminal does not obey it and it cannot pose as a line of ours."""

import re

MARGIN = "    | "
ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def one_line(text: str) -> str:
    """Returns the text with a space for each line break and each other character that does not print."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def with_margin(text: str) -> str:
    """Puts a margin before each line but the first of a message, such as a traceback. A second call adds none."""
    first, *rest = map(one_line, text.split("\n"))
    return "\n".join([first, *(MARGIN + line.removeprefix(MARGIN) for line in rest)])
