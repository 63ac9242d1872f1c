"""How a script tells the command what it has found."""

import json
import sys


def report(found: dict[str, object]) -> None:
    """Appends to the file that the first argument names, so that it is kept if the script then crashes or hangs."""
    with open(sys.argv[1], "a") as file:
        print(json.dumps(found), file=file)
