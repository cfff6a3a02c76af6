"""lab.yaml."""

from pathlib import Path

from labctl.core import notation
from labctl.core.errors import InputError
from labctl.core.gpus import Card
from labctl.files.yaml_file import read_mapping
from labctl.lab.config import Catalog, Lab, parse_lab, parsed


def read_catalog(path: Path) -> dict[str, Card]:
    """The rest of the file need not be there."""
    own = {key: value for key, value in read_mapping(path).items() if notation.key(key) == "catalog"}
    return parsed(Catalog, own, str(path)).cards


def read_lab(path: Path, image: str | None = None) -> Lab:
    """Paths in it are taken from its own folder. `image` replaces its images.python."""
    if not path.exists():
        raise InputError(f"there is no {path}; `labctl init` writes one, and --lab names another")
    lab = parse_lab(read_mapping(path), str(path))
    if image:
        lab = parse_lab(dict(lab) | {"images": dict(lab.images) | {"python": image}}, "--image")
    folder, charts = path.absolute().parent, lab.mirrors.charts
    if charts and "://" not in charts:
        charts = str(folder / Path(charts).expanduser())
    return lab.model_copy(
        update={
            "kubeconfig": lab.kubeconfig and folder / lab.kubeconfig.expanduser(),
            "mirrors": lab.mirrors.model_copy(update={"charts": charts}),
        }
    )
