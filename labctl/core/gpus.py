"""The GPUs that labctl knows: their names, memory and speed."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from labctl.core.errors import suggestion

# labctl's name for each GPU, and a pattern for the name that the driver or a cloud uses. The first match wins.
_PRODUCTS = {
    "t4": r"t4",
    "a2": r"a2",
    "l4": r"l4",
    "a10": r"a10",
    "a10g": r"a10g",
    "a30": r"a30",
    "a5000": r"a5000",
    "rtx4090": r"4090",
    "rtx6000-ada": r"6000-ada",
    "l40s": r"l40s",
    "a100-80": r"a100.*-80gb",
    "a100-40": r"a100",
    "h100-pcie": r"h100-pcie",
    "h100-nvl": r"h100-nvl",
    "h100-sxm": r"h100",
    "h200-nvl": r"h200-nvl",
    "h200-sxm": r"h200",
    "b200": r"b200",
}
CATALOG = tuple(_PRODUCTS)


class GpuSpecs(NamedTuple):
    """Memory is as the driver reports it. TFLOPS are for dense tensor operations; `tflops` is for 16 bits."""

    memory_mib: int
    bandwidth_gb_s: float | None = None
    tflops: float | None = None
    fp8_tflops: float | None = None
    fp4_tflops: float | None = None


# From NVIDIA's aiconfigurator and from quotations of its datasheets. The A100s are the PCIe ones.
CARDS = {
    "t4": GpuSpecs(15360, 320, 65),
    "a2": GpuSpecs(15356, 200, 18),
    "l4": GpuSpecs(23034, 300, 121, 242),
    "a10": GpuSpecs(23028, 600, 125),
    "a30": GpuSpecs(24576, 933, 165),
    "a5000": GpuSpecs(24564, 768, 111),
    "rtx4090": GpuSpecs(24564, 1008, 165.2, 330.3),
    "rtx6000-ada": GpuSpecs(49140, 960, 364, 728.5),
    "l40s": GpuSpecs(46068, 864, 362, 733),
    "a100-40": GpuSpecs(40960, 1555, 312),
    "a100-80": GpuSpecs(81920, 1935, 312),
    "h100-pcie": GpuSpecs(81559, 2000, 756.5, 1513),
    "h100-sxm": GpuSpecs(81559, 3350, 989, 1979),
    "h200-sxm": GpuSpecs(143771, 4800, 989, 1979),
    "b200": GpuSpecs(183359, 7700, 2250, 4500, 9000),
}


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def named(name: str, names: Iterable[str] = CATALOG) -> str | None:
    """Returns the item of `names` that equals `name` when letter case and punctuation are ignored."""
    return next((each for each in names if slug(each).replace("-", "") == slug(name).replace("-", "")), None)


def hint(typed: str, known: Iterable[str]) -> str:
    """Returns a suggestion to append to an error about an unknown GPU name, unless that is a real GPU's name."""
    if completions := [name for name in known if name.startswith(slug(typed))]:
        return f"; did you mean {' or '.join(completions)}?"
    return "" if named(typed) else suggestion(typed, known)


def of_product(product: str) -> str:
    """Returns labctl's name for a product such as NVIDIA-A100-SXM4-80GB. A MIG or shared slice keeps its own name."""
    words = slug(product)
    if not re.search(r"\b(mig|shared)\b", words):
        for name, pattern in _PRODUCTS.items():
            if re.search(rf"\b{pattern}\b", words):
                return name
    return words.removeprefix("nvidia-")[-36:].strip("-")
