"""hollow.py STORAGE ARCHIVE [FOLDER] < OUTPUT_OF_BUILDAH_INSPECT

Writes an image's archive in which each layer holds only the file `.layer`, with the path of the real layer in buildah's
storage. A node imports that at once, and mounts the real layers over the hollow ones. FOLDER becomes a top layer.
"""

import hashlib
import io
import json
import sys
import tarfile
from pathlib import Path


def tar_of(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def layers_of(image: str, storage: Path) -> list[str]:
    """Returns the folders of the image's layers, from the bottom up."""
    images, layers = (
        json.loads((storage / f"overlay-{kind}/{kind}.json").read_text()) for kind in ("images", "layers")
    )
    parents = {layer["id"]: layer.get("parent") for layer in layers}
    folders, layer = [], next(entry["layer"] for entry in images if entry["id"] == image)
    while layer:
        folders.insert(0, str(storage / "overlay" / layer / "diff"))
        layer = parents[layer]
    return folders


if __name__ == "__main__":
    storage, archive, *top = sys.argv[1:]
    image = json.load(sys.stdin)
    tars = [tar_of({".layer": folder.encode()}) for folder in layers_of(image["FromImageID"], Path(storage)) + top]
    layers = {hashlib.sha256(tar).hexdigest(): tar for tar in tars}
    config = {key: image["OCIv1"][key] for key in ("architecture", "os", "config")}
    config["rootfs"] = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in layers]}
    manifest = [{"Config": "config.json", "RepoTags": [image["FromImage"]], "Layers": list(layers)}]
    described = {"manifest.json": json.dumps(manifest).encode(), "config.json": json.dumps(config).encode()}
    Path(archive).write_bytes(tar_of(described | layers))
