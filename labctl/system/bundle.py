"""The files of the running labctl and of the folders that ship with it, which are copied into a cluster."""

import functools
import tomllib
from pathlib import Path

from labctl.files.atomic import digest

_PACKAGE = Path(__file__).parents[1]
# In a wheel the folders are inside the package. In a checkout they are next to it.
ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
_CODE = ("**/*.py", "**/*.j2", "engines/**/*.json")
# The files that pods read. terraform/ is left out, because in a checkout it may contain a state file.
_FOR_PODS = ("kubernetes/**/*.*", "workflows/*.*", "notebooks/*.ipynb", "pyproject.toml", "constraints.txt")


@functools.cache
def files() -> dict[str, Path]:
    """Each file, by the path that it has in a wheel."""
    paths = {f"labctl/{path.relative_to(_PACKAGE)}": path for kind in _CODE for path in _PACKAGE.glob(kind)}
    for pattern in _FOR_PODS:
        paths |= {f"labctl/bundled/{path.relative_to(ROOT)}": path for path in ROOT.glob(pattern)}
    return dict(sorted(paths.items()))


@functools.cache
def code_digest() -> str:
    return digest(*(part for name, path in files().items() for part in (name, path.read_text(encoding="utf-8"))))


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return list(project["dependencies"])


def requirements_digest(image: str) -> str:
    return digest(image, *requirements(), (ROOT / "constraints.txt").read_text(encoding="utf-8"))
