"""In place of llama.cpp's `llama-server`: the server of known timings, with one slot for each of `--parallel`."""

import argparse
import contextlib
import shlex
import socket
import sys
from pathlib import Path

import psutil

from tests.standins.server import Config, Server


def install(folder):
    """Writes the command `llama-server` into `folder`, which then belongs on PATH."""
    folder.mkdir()
    root, python = shlex.quote(str(Path(__file__).parents[2])), shlex.quote(sys.executable)
    (command := folder / "llama-server").write_text(f'#!/bin/sh\nPYTHONPATH={root} exec {python} -m {__name__} "$@"\n')
    command.chmod(0o755)
    return folder


def children_of(process):
    """The llama-servers that a labctl process has started, whether real or this stand-in."""
    found = []
    for child in psutil.Process(process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if "--alias" in child.cmdline() else []
    return found


class _Logging(Server):
    def complete(self, peer, body):
        print("launch_slot", flush=True)  # The real one logs this word for each request.
        return super().complete(peer, body)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--alias")
    parser.add_argument("--port", type=int)
    parser.add_argument("--parallel", type=int)
    options, _ = parser.parse_known_args()
    if options.port:  # Otherwise it was asked for its version or its GPUs, and has neither.
        config = Config(model=options.alias, slots=options.parallel, keep_bodies=False)
        _Logging(config).serve(socket.create_server((config.address, options.port), backlog=1024))


if __name__ == "__main__":
    main()
