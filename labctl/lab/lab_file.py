"""Reads and validates lab.yaml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labctl.core import notation
from labctl.core.errors import InputError, suggestion
from labctl.core.gpus import GpuSpecs
from labctl.core.validation import Problem, validate
from labctl.files.yaml_file import read_mapping
from labctl.lab.config import Catalog, Images
from labctl.lab.providers import PROVIDERS
from labctl.lab.providers.interface import ProviderLab


def read_catalog(path: Path) -> dict[str, GpuSpecs]:
    """Reads only the field `catalog`, so the file need not describe a lab."""
    fields = {"catalog": _field(read_mapping(path), "catalog")}
    return validate(Catalog, fields, lambda problem: _describe(problem, path)).cards


def read_lab(path: Path, image: str | None = None) -> ProviderLab:
    """Relative paths in the file start from its folder. `image` replaces its images.python."""
    if not path.exists():
        raise InputError(f"{path} does not exist; run `labctl init` to write it, or choose another file with --lab")
    lab = parse_lab(read_mapping(path), str(path))
    images, charts = lab.images, lab.mirrors.charts
    if image:
        images = validate(Images, dict(images) | {"python": image}, lambda problem: f"--image: {problem.message}")
    if charts and "://" not in charts:
        charts = str(path.absolute().parent / Path(charts).expanduser())
    return lab.model_copy(update={"images": images, "mirrors": lab.mirrors.model_copy(update={"charts": charts})})


def parse_lab(fields: Mapping[str, Any], source: str) -> ProviderLab:
    provider = str(_field(fields, "provider")).strip().lower()
    if provider not in PROVIDERS:
        raise InputError(f"{source}: provider should be one of {', '.join(PROVIDERS)}{suggestion(provider, PROVIDERS)}")

    def describe(problem: Problem) -> str:
        if problem.kind in ("missing", "too_short"):
            return f"{source}: provider {provider} needs {'.'.join(problem.location)}"
        return _describe(problem, source)

    return validate(PROVIDERS[provider], fields, describe)


def _field(fields: Mapping[str, Any], name: str) -> Any:
    return next((value for key, value in fields.items() if notation.key(key) == name), None)


def _describe(problem: Problem, source: Path | str) -> str:
    # Quantities are the only values that pydantic checks against a pattern.
    is_quantity = problem.kind == "string_pattern_mismatch"
    message = "should be a quantity such as 2, 500m or 4Gi" if is_quantity else problem.message
    return ": ".join(filter(None, (str(source), ".".join(problem.location), message)))
