"""Asks a running engine for its version."""

import json
import re
from typing import Any

from labctl.serving.endpoint import Endpoint

_TIMEOUT_S = 2.0
# For each engine: the paths that may tell, newest first, and the key in the answer.
_VERSION_PAGES = {
    "vllm": (("/version",), "version"),
    "sglang": (("/server_info", "/get_server_info"), "version"),
    "llamacpp": (("/props",), "build_info"),
    "tgi": (("/info",), "version"),
    "nim": (("/v1/version",), "release"),
}


def read(engine: str, endpoint: Endpoint, root: str) -> str | None:
    """`root` is the path under which the engine is served: empty, unless a proxy adds a prefix."""
    paths, key = _VERSION_PAGES.get(engine, ((), ""))
    for path in paths:
        answer = _object_at(endpoint, root + path)
        # Many programs have an /info with a version.
        if engine == "tgi" and not str(answer.get("router")).startswith("text-generation-router"):
            continue
        if isinstance(version := answer.get(key), str) and re.fullmatch(r"[ -~]{1,80}", version):
            return version
    return None


def _object_at(endpoint: Endpoint, path: str) -> dict[str, Any]:
    try:
        answer = json.loads(endpoint.page(path, _TIMEOUT_S) or b"")
    except ValueError:
        return {}
    return answer if isinstance(answer, dict) else {}
