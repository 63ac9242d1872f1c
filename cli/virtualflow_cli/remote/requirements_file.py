"""Finds a job's requirements file, and the files in the code's folder that it names. Only pip interprets it."""

import codecs
import os
import re
from collections.abc import Iterator
from pathlib import Path

from virtualflow_cli.remote.connection import ClusterError

DEFAULT = "requirements.txt"
ARCHIVES = (".whl", ".tar.gz", ".zip")
_LINE = re.compile(
    r"""\s*(?:(?P<nested>-r|-c|--requirement|--constraint)|(?P<links>-f|--find-links)|-e|--editable)?[\s=]*
    (?:"(?P<quoted>[^"]+)"|(?P<plain>[^\s;#\[]+))""",
    re.VERBOSE,
)


def find(given: str | os.PathLike[str] | None, code: Path | None) -> Path | None:
    """Returns the named file, or by default the code's own. An empty name means none."""
    if given is None:
        return code / DEFAULT if code and (code / DEFAULT).is_file() else None
    if given == "":
        return None
    for path in (Path(given), (code or Path()) / given):
        if path.exists() and not path.is_dir():
            return path
    raise ClusterError(f"The requirements file {given} does not exist. Check its name.", 0)


def lines_of(data: bytes) -> list[str]:
    """Returns the lines that say something. PowerShell writes `pip freeze > requirements.txt` as UTF-16."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = data.decode("utf-16" if wide else "utf-8-sig", errors="replace").splitlines()
    return [line for line in lines if line.partition("#")[0].strip()]


def named_files(data: bytes, code: Path, within: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the packages and further requirements that these name. They are sent even if Git ignores them.

    `within` holds the files that have led to this one. As in pip, an option's path starts at the last of them.
    """
    for match in filter(None, map(_LINE.match, lines_of(data))):
        name, is_option = match["quoted"] or match["plain"], match["nested"] or match["links"]
        path = Path(os.path.normpath((within[-1].parent if within and is_option else code) / name))
        if os.path.isabs(name) or not os.path.exists(path) or path in within:
            continue
        if not path.is_relative_to(code):
            raise ClusterError(f"The requirements name {name}, which is outside the code's folder. Copy it there.", 0)
        if path.is_file() and (is_option or name.endswith(ARCHIVES)):
            yield path
            yield from named_files(path.read_bytes(), code, (*within, path)) if match["nested"] else ()
        elif match["links"]:
            yield from sorted(each for each in path.iterdir() if each.name.endswith(ARCHIVES))
