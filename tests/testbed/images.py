"""Container images, made here because no registry need be reachable.

They are nearly empty: the runtime lends every container this machine's /usr and Python, read-only.
"""

import hashlib
import io
import json
import re
import subprocess
import tarfile


def _add(archive, name, data=None, link=None, mode=0o755):
    member = tarfile.TarInfo(name)
    member.mode, member.size, member.linkname = mode, len(data or b""), link or ""
    member.type = tarfile.SYMTYPE if link else tarfile.DIRTYPE if data is None else tarfile.REGTYPE
    archive.addfile(member, io.BytesIO(data or b""))


def _layer(fill):
    with io.BytesIO() as buffer:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            fill(archive)
        return buffer.getvalue()


def skeleton(archive):
    for name in ("bin", "sbin", "lib", "lib64"):
        _add(archive, name, link=f"usr/{name}")
    _add(archive, "tmp", mode=0o1777)
    _add(archive, "etc/passwd", b"root:x:0:0::/root:/bin/sh\n")


def pause(archive):
    """A pod's sandbox is lent nothing, so this one holds `sleep` and its libraries."""
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/usr/bin/sleep"], text=True))
    for path in ("/usr/bin/sleep", *libraries):
        with open(path, "rb") as file:  # noqa: PTH123
            _add(archive, path.lstrip("/"), file.read())


def archive_of(names, fill, **config):
    layer = _layer(fill)
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    image = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": layers}
    manifest = [{"Config": "config.json", "RepoTags": names, "Layers": ["layer.tar"]}]

    def fill_archive(archive):
        _add(archive, "layer.tar", layer)
        _add(archive, "config.json", json.dumps(image).encode())
        _add(archive, "manifest.json", json.dumps(manifest).encode())

    return _layer(fill_archive)
