"""lend.py FOLDER REQUIREMENT...

Links the files of packages that this interpreter has, and of all that they require, into a folder. Prints their names.
"""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from packaging.requirements import Requirement

OF_EVERY_ENVIRONMENT = {"pip", "setuptools"}


def closure(texts: list[str]) -> dict[str, importlib.metadata.Distribution]:
    found, seen = {}, set()
    waiting = [Requirement(text) for text in texts]
    while waiting:
        wanted = waiting.pop()
        if wanted.name in OF_EVERY_ENVIRONMENT or str(wanted) in seen:
            continue
        seen.add(str(wanted))
        package = importlib.metadata.distribution(wanted.name)
        found[f"{package.name}=={package.version}"] = package
        for needed in map(Requirement, package.requires or []):
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in {"", *wanted.extras}):
                waiting.append(needed)
    return found


def link(package: importlib.metadata.Distribution, folder: Path) -> None:
    names = [str(file) for file in package.files or [] if file.parts[0] != ".." and not (folder / file).exists()]
    # Bytecode that was written after the installation is in no package's list.
    names += [importlib.util.cache_from_source(name) for name in names if name.endswith(".py")]
    for name in names:
        source, target = Path(str(package.locate_file(name))), folder / name
        if source.exists() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(source, target)
            except OSError:  # They are on different file systems.
                shutil.copy2(source, target)


if __name__ == "__main__":
    for name, package in sorted(closure(sys.argv[2:]).items()):
        link(package, Path(sys.argv[1]))
        print(name)
