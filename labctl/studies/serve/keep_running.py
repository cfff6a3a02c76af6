"""`labctl serve`: one engine, for as long as it is wanted."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from labctl.serving.server import Server, Site
from labctl.system import processes

# Unless the settings say otherwise, a request and its answer may have this many tokens.
_USUAL_TOKENS = 4095


def serve(site: Site, seconds: float, announce: Callable[[Server], None]) -> None:
    until_s = time.monotonic() + seconds
    tokens = min(_USUAL_TOKENS, site.context_tokens or _USUAL_TOKENS)
    with tempfile.TemporaryDirectory() as logs, site.serving(tokens, Path(logs), {}) as server:
        announce(server)
        while time.monotonic() < until_s:
            server.check()
            processes.pause(0.2)
