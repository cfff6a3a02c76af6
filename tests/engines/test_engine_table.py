import subprocess
import sys

from labctl.engines import ENGINES


def test_each_engine_is_listed_under_its_own_name():
    assert [engine.name for engine in ENGINES.values()] == list(ENGINES)


def test_the_table_imports_no_heavy_library():
    program = "import sys, labctl.engines; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert {"pydantic", "numpy", "yaml", "kubernetes", "msgspec", "ssl"}.isdisjoint(imported.split())
