"""This very labctl, with the folders that ship beside it, as something to copy into a cluster."""

import functools
import tomllib
from pathlib import Path

from labctl.files.atomic import digest

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the folders inside the package; a checkout, beside it.
ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
_CODE = ("**/*.py", "**/*.j2", "engines/**/*.json")
# What pods read. Terraform's folder is left out: in a checkout it may hold a state.
_FOR_PODS = ("kubernetes/**/*.*", "workflows/*.*", "notebooks/*.ipynb", "pyproject.toml", "constraints.txt")


@functools.cache
def files() -> dict[str, Path]:
    """By their names in a wheel."""
    found = {f"labctl/{path.relative_to(_PACKAGE)}": path for kind in _CODE for path in _PACKAGE.glob(kind)}
    for pattern in _FOR_PODS:
        found |= {f"labctl/bundled/{path.relative_to(ROOT)}": path for path in ROOT.glob(pattern)}
    return dict(sorted(found.items()))


@functools.cache
def code_digest() -> str:
    return digest(*(part for name, path in files().items() for part in (name, path.read_text(encoding="utf-8"))))


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return list(project["dependencies"])


def requirements_digest(image: str) -> str:
    return digest(image, *requirements(), (ROOT / "constraints.txt").read_text(encoding="utf-8"))
