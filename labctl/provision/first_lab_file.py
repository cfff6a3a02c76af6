"""`labctl init`: writes the first lab.yaml."""

import re
from pathlib import Path

import yaml

from labctl.core.errors import InputError
from labctl.lab.cluster import Say
from labctl.lab.providers import PROVIDERS
from labctl.lab.providers.interface import InitOptions

_COMMENTS = {
    "price": "The price of one GPU for one hour.",
    "max_count": "The most GPUs that benchmarks may use at the same time.",
    "nfs": "host:/path. Or replace this line with a storage_class that offers ReadWriteMany.",
    "project": "The project's id.",
    "gpu_operator": "full: drivers, DCGM and node labels. metrics: only DCGM and node labels. none: do not install it.",
}


def write_lab_file(lab_file: Path, provider: str, options: InitOptions, say: Say) -> None:
    if lab_file.exists():
        raise InputError(f"{lab_file} exists; remove it, or choose another file with --lab")
    fields = {"provider": provider} | PROVIDERS[provider].initial_fields(options, say)
    text = yaml.safe_dump(fields, sort_keys=False).replace(": null\n", ":\n")
    for name, comment in _COMMENTS.items():
        text = re.sub(rf"(?m)^( *{name}:.*)$", rf"\1  # {comment}", text)
    try:
        with lab_file.open("x", encoding="utf-8") as file:  # The file may have appeared while the cluster was read.
            file.write(text)
        PROVIDERS[provider].write_extra_files(lab_file.parent, say)
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}") from error
