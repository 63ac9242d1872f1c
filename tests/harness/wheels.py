"""Makes small wheels, so that tests of requirements need no registry."""

import base64
import hashlib
import zipfile


def make_wheel(folder, name, version, source="", requires=(), module=None):
    """Writes a wheel with one module, which has its `VERSION`, and returns its path."""
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        f"{module or name}/__init__.py": f"VERSION = {version!r}\n{source}",
        f"{info}/METADATA": "\n".join(metadata + [f"Requires-Dist: {each}" for each in requires]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    sums = {path: base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()) for path, text in files.items()}
    record = "".join(f"{path},sha256={sums[path].decode().rstrip('=')},\n" for path in files)
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in (files | {f"{info}/RECORD": record}).items():
            archive.writestr(path, text)
    return wheel
