"""The GPUs that labctl knows by name."""

import re
from collections.abc import Iterable

# Each name, and what the driver or a cloud calls that card. The first match wins.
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


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def named(name: str, names: Iterable[str] = CATALOG) -> str | None:
    """The one of `names` that `name` spells, case and punctuation aside."""
    return next((each for each in names if slug(each).replace("-", "") == slug(name).replace("-", "")), None)


def of_product(product: str) -> str:
    """The name for a product such as NVIDIA-A100-SXM4-80GB. A slice of a card is not that card."""
    words = slug(product)
    if not re.search(r"\b(mig|shared)\b", words):
        for name, pattern in _PRODUCTS.items():
            if re.search(rf"\b{pattern}\b", words):
                return name
    return words.removeprefix("nvidia-")[-36:].strip("-")
