"""labctl: a benchmarking lab for serving language models.

`labctl.load(path)` reads a store of results; `labctl.analysis.plots` draws them.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labctl.analysis.frames import load

__all__ = ["__version__", "load"]
__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    # Every command and every load process imports this module, and few need pandas.
    if name == "load":
        return importlib.import_module("labctl.analysis.frames").load
    raise AttributeError(f"module 'labctl' has no attribute {name!r}")
