"""The hourly price of a GPU: from --price, or else from lab.yaml."""

from collections.abc import Collection, Mapping
from pathlib import Path

from labctl.core import gpus, notation
from labctl.core.errors import InputError
from labctl.core.validation import validate
from labctl.spec.value_types import Positive


def read_lab_prices(path: Path) -> dict[str, float]:
    """Reads only the prices, so the file need not describe a whole lab."""
    from labctl.files.yaml_file import read_mapping

    def field(fields: object, name: str) -> object:
        return (
            next((v for k, v in fields.items() if notation.key(k) == name), None) if isinstance(fields, dict) else None
        )

    listed = field(read_mapping(path), "gpus")
    prices = {str(name): field(each, "price") for name, each in listed.items()} if isinstance(listed, dict) else {}
    given = {name: price for name, price in prices.items() if price is not None}
    checked: dict[str, float] = validate(
        dict[str, Positive], given, lambda problem: f"{path}: gpus.{problem.location[0]}.price: {problem.message}"
    )
    return checked


def check_names(prices: Mapping[str, float], estimated: Collection[str]) -> None:
    if unknown := [name for name in prices if not gpus.meant_by(name, estimated)]:
        hint = gpus.hint(unknown[0], estimated) or f"; it is for {', '.join(sorted(estimated))}"
        raise InputError(f"--price names {unknown[0]}, which is not in this estimate{hint}")


def price_of(gpu: str, prices: Mapping[str, float], count: int) -> float | None:
    """The price of `count` of these GPUs."""
    return prices[name] * count if (name := gpus.name_for(gpu, prices)) else None
