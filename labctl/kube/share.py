"""Copies files to and from the lab's shared volume, through a pod that mounts it and needs only a shell and tar."""

import contextlib
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from labctl.core.errors import LabError
from labctl.files.atomic import replacing
from labctl.kube import health
from labctl.kube.client import ApiError, Kube, Object, name_of
from labctl.system import processes, programs

MOUNT = PurePosixPath("/work")
# The folder for everything that is not the user's: labctl's code, charts and model weights.
INTERNAL_FOLDER = MOUNT / ".labctl"

# It unpacks under a temporary name first, so a folder that exists is always complete.
_UNPACK = 'mkdir -p "${1%/*}" && t=$(mktemp -d "$1.XXXXXX") && tar -xf - -C "$t" && chmod 755 "$t" && mv -T "$t" "$1"'
_LIST = 'for p; do [ ! -e "$p" ] || find "$p" -path ./.labctl -prune -o -type f -exec sha256sum -z {} + || exit; done'


class ShareClient:
    def __init__(self, kube: Kube, pod: str, kubectl: Path) -> None:
        self._exec: list[str | Path] = [kubectl, *kube.flags(), "exec", "--stdin", pod, "--container=main", "--"]

    def shell(self, action: str, script: str, *arguments: object) -> str:
        """Runs `script` in the pod. The arguments are passed as $1, $2 and so on, so they need no quoting."""
        return processes.run(self._command(script, *arguments), action)

    def exists(self, path: PurePosixPath) -> bool:
        return bool(self.shell(f"look for {path}", '[ ! -e "$1" ] || echo yes', path))

    def put(self, folder: PurePosixPath, files: Mapping[str, Path]) -> None:
        """Creates `folder` with these files, unless it exists. So its name must change whenever its content does."""
        if self.exists(folder):
            return
        with self._streaming(f"copy {folder} to the share", _UNPACK, folder, stdin=subprocess.PIPE) as child:
            assert child.stdin
            with tarfile.open(fileobj=child.stdin, mode="w|", dereference=True) as archive:
                for name, path in files.items():
                    archive.add(path, name, recursive=False)
            child.stdin.close()

    def checksums(self, paths: Sequence[str] = (".",)) -> dict[str, str]:
        """The SHA-256 of each of the user's files under these paths, by its path relative to the share's root."""
        lines = self.shell("list the share", _LIST, *(f"./{path}".removesuffix("/.") for path in paths)).split("\0")
        return {line[66:].removeprefix("./"): line[:64] for line in lines if line}

    def get(self, targets: Mapping[str, Path]) -> None:
        """Copies each named file to its target. Any other file that the pod sends is ignored."""
        with tempfile.TemporaryFile() as names:
            names.write("".join(f"./{name}\0" for name in targets).encode())
            names.seek(0)
            script = "tar -cf - --hard-dereference --null -T -"
            with self._streaming("read the share", script, stdin=names, stdout=subprocess.PIPE) as child:
                assert child.stdout
                with tarfile.open(fileobj=child.stdout, mode="r|") as archive:
                    for member in archive:
                        target = targets.get(member.name.removeprefix("./"))
                        if target and member.isfile() and (source := archive.extractfile(member)):
                            with replacing(target) as temporary, temporary.open("wb") as copy:
                                shutil.copyfileobj(source, copy)
                child.stdout.read()

    @contextlib.contextmanager
    def _streaming(self, action: str, script: str, *arguments: object, **pipes: object) -> Iterator[processes.Process]:
        with tempfile.TemporaryFile() as errors:
            failure: object = None
            with processes.Process(self._command(script, *arguments), stderr=errors, **pipes) as child:
                try:
                    yield child
                    child.wait()
                except (OSError, tarfile.TarError) as error:
                    failure = error
            if failure or child.returncode:
                errors.seek(0)
                stderr = processes.last_lines(errors.read().decode(errors="replace"))
                raise LabError(f"cannot {action}: {'; '.join(map(str, filter(None, (failure, stderr))))}")

    def _command(self, script: str, *arguments: object) -> list[str | Path]:
        return [*self._exec, "sh", "-c", script, "sh", *map(str, arguments)]


@contextlib.contextmanager
def open_share(kube: Kube, pod: Object, say: Callable[[str], None]) -> Iterator[ShareClient]:
    kubectl = programs.find("kubectl", say)
    name = name_of(kube.create(pod))

    def check() -> health.NotReady | None:
        current = kube.get("Pod", name)
        return health.of_pod(kube, current) if current else health.NotReady("it was deleted", final=True)

    try:
        health.wait("the pod that mounts the share", check, say)
        yield ShareClient(kube, name, kubectl)
    finally:
        with contextlib.suppress(ApiError):  # The pod also exits by itself after some hours.
            kube.delete("Pod", name)
