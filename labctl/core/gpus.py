"""The GPUs that labctl knows: their names, memory and speed."""

import re
from collections.abc import Collection, Iterable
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
    "a40": r"a40",
    "a5000": r"a5000",
    "a6000": r"a6000",
    "rtx4090": r"4090",
    "rtx5090": r"5090",
    "rtx6000-ada": r"6000-ada",
    "rtx-pro-6000-workstation": r"pro-6000.*-workstation",
    "rtx-pro-6000": r"pro-6000",
    "l40": r"l40",
    "l40s": r"l40s",
    "a100-80-sxm": r"a100-sxm4-80gb",
    "a100-40-sxm": r"a100-sxm4",
    "a100-80": r"a100.*-80gb",
    "a100-40": r"a100",
    "h100-pcie": r"h100-pcie",
    "h100-nvl": r"h100-nvl",
    "h100-sxm": r"h100",
    "h200-nvl": r"h200-nvl",
    "h200-sxm": r"h200",
    "gh200-144": r"gh200-144gb?",
    "gh200": r"gh200",
    "b200": r"b200",
    "b300": r"b300",
    "mi300x": r"mi300x",
}
CATALOG = tuple(_PRODUCTS)
# The shorter name also stands for these variants, wherever no GPU has exactly that name.
_SHORT_NAMES = {"a100-80-sxm": "a100-80", "a100-40-sxm": "a100-40", "rtx-pro-6000-workstation": "rtx-pro-6000"}


class GpuSpecs(NamedTuple):
    """Memory is as the driver reports it. TFLOPS are for dense tensor operations; `tflops` is for 16 bits."""

    memory_mib: int
    bandwidth_gb_s: float | None = None
    tflops: float | None = None
    fp8_tflops: float | None = None
    fp4_tflops: float | None = None
    # The speed of NVLink or a similar link to the other GPUs, in one direction. None if they are joined by PCIe.
    link_gb_s: float | None = None


# From NVIDIA's aiconfigurator, from quotations of the makers' datasheets, and from public output of their drivers.
# The GeForce figures are for accumulation in 32 bits. A bridge between two PCIe cards is optional, so none is assumed.
CARDS = {
    "t4": GpuSpecs(15360, 320, 65),
    "a2": GpuSpecs(15356, 200, 18),
    "l4": GpuSpecs(23034, 300, 121, 242),
    "a10": GpuSpecs(23028, 600, 125),
    "a10g": GpuSpecs(23028, 600, 70),
    "a30": GpuSpecs(24576, 933, 165),
    "a40": GpuSpecs(46068, 696, 149.7),
    "a5000": GpuSpecs(24564, 768, 111),
    "a6000": GpuSpecs(49140, 768, 154.8),
    "rtx4090": GpuSpecs(24564, 1008, 165.2, 330.3),
    "rtx5090": GpuSpecs(32607, 1792, 209.5, 419, 1676),
    "rtx6000-ada": GpuSpecs(49140, 960, 364, 728.5),
    "rtx-pro-6000": GpuSpecs(97887, 1597, 467.8, 935.6, 1871),  # The Server Edition.
    "rtx-pro-6000-workstation": GpuSpecs(97887, 1792, 503.8, 1007.6, 2015),
    "l40": GpuSpecs(46068, 864, 181, 362),
    "l40s": GpuSpecs(46068, 864, 362, 733),
    "a100-40": GpuSpecs(40960, 1555, 312),
    "a100-40-sxm": GpuSpecs(40960, 1555, 312, link_gb_s=300),
    "a100-80": GpuSpecs(81920, 1935, 312),
    "a100-80-sxm": GpuSpecs(81920, 2039, 312, link_gb_s=300),
    "h100-pcie": GpuSpecs(81559, 2000, 756.5, 1513),
    "h100-nvl": GpuSpecs(95830, 3900, 835, 1670),
    "h100-sxm": GpuSpecs(81559, 3350, 989, 1979, link_gb_s=450),
    "h200-nvl": GpuSpecs(143771, 4800, 835, 1670),
    "h200-sxm": GpuSpecs(143771, 4800, 989, 1979, link_gb_s=450),
    "gh200": GpuSpecs(97871, 4000, 989, 1979),
    "b200": GpuSpecs(183359, 7700, 2250, 4500, 9000, link_gb_s=900),
    "b300": GpuSpecs(275040, 7750, 2250, 4500, 14000, link_gb_s=900),
    "mi300x": GpuSpecs(196592, 5300, 1307, 2615, link_gb_s=448),
}


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def named(name: str, names: Iterable[str] = CATALOG) -> str | None:
    """Returns the item of `names` that equals `name` when letter case and punctuation are ignored."""
    return next((each for each in names if slug(each).replace("-", "") == slug(name).replace("-", "")), None)


def name_for(gpu: str, names: Collection[str]) -> str | None:
    """Returns the item of `names` that stands for this GPU: its own name, or else the shorter one."""
    return named(gpu, names) or named(_SHORT_NAMES.get(gpu, gpu), names)


def meant_by(typed: str, present: Collection[str]) -> str | None:
    """Returns the GPU among those `present` that a user means: a100-80 finds a100-80-sxm if there is no a100-80."""
    return named(typed, present) or next((gpu for gpu in present if name_for(gpu, [typed])), None)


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
