"""Files to and from the lab's share, through a pod that mounts it and needs nothing but a shell and tar."""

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
# Everything on the share that is not the user's: labctl itself, charts, weights.
OWN = MOUNT / ".labctl"

# Unpacked under another name first, so that a folder that exists is whole.
_UNPACK = 'mkdir -p "${1%/*}" && t=$(mktemp -d "$1.XXXXXX") && tar -xf - -C "$t" && chmod 755 "$t" && mv -T "$t" "$1"'
_LIST = 'for p; do [ ! -e "$p" ] || find "$p" -path ./.labctl -prune -o -type f -exec sha256sum -z {} + || exit; done'


class Share:
    def __init__(self, kube: Kube, pod: str, kubectl: Path) -> None:
        self._exec: list[str | Path] = [kubectl, *kube.flags(), "exec", "--stdin", pod, "--container=main", "--"]

    def shell(self, what: str, script: str, *arguments: object) -> str:
        """The arguments reach `script` as $1 and so on, never as part of it."""
        return processes.run(self._command(script, *arguments), what)

    def has(self, path: PurePosixPath) -> bool:
        return bool(self.shell(f"look for {path}", '[ ! -e "$1" ] || echo yes', path))

    def put(self, folder: PurePosixPath, files: Mapping[str, Path]) -> None:
        """Make `folder` unless it exists: its name must say what it holds."""
        if self.has(folder):
            return
        with self._streaming(f"copy {folder} to the share", _UNPACK, folder, stdin=subprocess.PIPE) as child:
            assert child.stdin
            with tarfile.open(fileobj=child.stdin, mode="w|", dereference=True) as archive:
                for name, path in files.items():
                    archive.add(path, name, recursive=False)
            child.stdin.close()

    def checksums(self, paths: Sequence[str] = (".",)) -> dict[str, str]:
        """Of the user's files under these paths, by their names from the share's root."""
        lines = self.shell("list the share", _LIST, *(f"./{path}".removesuffix("/.") for path in paths)).split("\0")
        return {line[66:].removeprefix("./"): line[:64] for line in lines if line}

    def get(self, targets: Mapping[str, Path]) -> None:
        """Copy each named file to its target. Only those are written, whatever the pod sends."""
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
    def _streaming(
        self, what: str, script: str, *arguments: object, **pipes: object
    ) -> Iterator[subprocess.Popen[bytes]]:
        with tempfile.TemporaryFile() as errors:
            failure: object = None
            with processes.started(self._command(script, *arguments), stderr=errors, **pipes) as child:
                try:
                    yield child
                    child.wait()
                except (OSError, tarfile.TarError) as error:
                    failure = error
            if failure or child.returncode:
                errors.seek(0)
                said = processes.last_lines(errors.read().decode(errors="replace"))
                raise LabError(f"cannot {what}: {'; '.join(map(str, filter(None, (failure, said))))}")

    def _command(self, script: str, *arguments: object) -> list[str | Path]:
        return [*self._exec, "sh", "-c", script, "sh", *map(str, arguments)]


@contextlib.contextmanager
def opened(kube: Kube, pod: Object, say: Callable[[str], None]) -> Iterator[Share]:
    kubectl = programs.find("kubectl", say)
    name = name_of(kube.create(pod))

    def look() -> health.Trouble | None:
        found = kube.get("Pod", name)
        return health.of_pod(kube, found) if found else health.Trouble("it was deleted", final=True)

    try:
        health.wait("the pod that mounts the share", look, say)
        yield Share(kube, name, kubectl)
    finally:
        with contextlib.suppress(ApiError):  # It also has a deadline.
            kube.delete("Pod", name)
