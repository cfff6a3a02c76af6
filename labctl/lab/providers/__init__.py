"""The places where a lab can run. Each is one class, which owns its fields of lab.yaml."""

from labctl.lab.providers.existing import ExistingLab
from labctl.lab.providers.gke import GkeLab
from labctl.lab.providers.interface import ProviderLab
from labctl.lab.providers.selectel import SelectelLab

# By the value of `provider` in lab.yaml. A cloud's Terraform module is the folder of that name in terraform/.
PROVIDERS: dict[str, type[ProviderLab]] = {
    "existing": ExistingLab,
    "selectel": SelectelLab,
    "gke": GkeLab,
}
