"""Reading the manual's code blocks, so that tests run what users are told to."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def block(page, containing):
    """Returns the one code block of the page that has these words."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    [found] = [text for text in blocks if containing in text]
    return found


def patched(script, diff):
    """Returns a script with the changes that a page shows in a `diff` block."""
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert before in script
        script = script.replace(before, after)
    return script
