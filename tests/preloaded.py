"""What the fork server of `tests.forking` imports, once for all the commands that it starts.

Only modules that do not read the environment on import belong here, because each command gets its own environment
after the fork. That rules out huggingface_hub and kubernetes.
"""

import gc
import importlib
import pkgutil

LIBRARIES = """
    click filelock jinja2 matplotlib.backends.backend_agg matplotlib.figure msgspec numpy pandas
    prometheus_client.parser pyarrow.dataset pyarrow.json pyarrow.parquet pydantic rich.progress rich.table
    scipy.special urllib.request yaml
"""

for name in LIBRARIES.split():
    importlib.import_module(name)
for package in map(importlib.import_module, ("labctl.core", "labctl.metrics", "labctl.spec")):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
# multiprocessing imports the parent's main script again in each child, and that script imports pytest.
importlib.import_module("pytest")
# Otherwise the garbage collector of each child would touch, and so copy, all of the above.
gc.freeze()
