"""Showing users' text so that it stays text: a terminal does not obey it, and it cannot pose as a line of ours."""

MARGIN = "    | "


def one_line(text: str) -> str:
    """With a space for each line break and each other character that does not print."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def with_margin(text: str) -> str:
    """For a message that may have several lines, such as a traceback. All but the first get a margin, once."""
    first, *rest = map(one_line, text.split("\n"))
    return "\n".join([first, *(MARGIN + line.removeprefix(MARGIN) for line in rest)])
