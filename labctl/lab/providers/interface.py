"""What a provider must define. A class that leaves out an abstract method cannot be instantiated."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, JsonValue, model_validator

from labctl.core.errors import InputError, LabError
from labctl.lab.config import Gpu, Gpus, Lab, Storage, private_folder
from labctl.spec.value_types import Choice, Name


class InitOptions(NamedTuple):
    """The options of `labctl init`."""

    context: str | None = None
    kubeconfig: Path | None = None
    nfs: str | None = None
    storage_class: str | None = None


class ProviderLab(Lab):
    """A lab with a provider, which is what a lab.yaml describes."""

    @classmethod
    @abstractmethod
    def initial_fields(cls, options: InitOptions, say: Callable[[str], None]) -> dict[str, Any]:
        """The lab.yaml that `labctl init` writes. None leaves a field empty for the user to fill in."""

    @classmethod
    def write_extra_files(cls, folder: Path, say: Callable[[str], None]) -> None:
        """Writes any other file that `labctl init` should put next to lab.yaml."""

    @property
    @abstractmethod
    def location(self) -> str:
        """Where the lab is, in words that can follow its name."""

    @abstractmethod
    def kube_context(self, lab_file: Path) -> tuple[str, Path | None]:
        """The cluster's context, and the kubeconfig that contains it. None is the user's own."""


class TerraformModule(NamedTuple):
    """What labctl must know about a cloud's module, so that it loses no results and leaves nothing billed."""

    # The output with the share's address, as host:/path. The module must also have the output `kubeconfig`.
    share_output: str
    # The resource types that hold the results. `up` refuses a plan that would delete or replace one.
    share_types: tuple[str, ...]
    # The resource types that reach the state only when they are ready. If their creation is interrupted, they may exist
    # without Terraform knowing. So the first Ctrl-C lets it finish, and otherwise `up` and `down` warn about them.
    slow_types: tuple[str, ...]
    # The variable that selects the project or account. `up` refuses to change it while resources exist.
    project_variable: str


class CloudGpu(Gpu):
    flavor: Name
    zone: Choice[Name]
    preemptible: bool = False


class CloudLab(ProviderLab):
    """A lab whose cluster and share are created by the Terraform module in terraform/<provider>."""

    region: Choice[Name]
    gpus: Gpus[CloudGpu]
    # Values for any variable of the module. They override those of `terraform_variables`.
    terraform: dict[str, JsonValue] = Field(default={}, exclude=True)

    @classmethod
    @abstractmethod
    def example_fields(cls) -> dict[str, Any]:
        """A small lab at this provider, for `labctl init`."""

    @property
    @abstractmethod
    def module(self) -> TerraformModule: ...

    @abstractmethod
    def check_login(self) -> None:
        """Raises InputError if credentials or a login tool are missing. Terraform's plan then tests them."""

    @abstractmethod
    def terraform_variables(self) -> dict[str, Any]:
        """The module's variables that follow from lab.yaml."""

    @classmethod
    def initial_fields(cls, options: InitOptions, say: Callable[[str], None]) -> dict[str, Any]:
        if any(options):
            raise InputError("--context, --kubeconfig, --nfs and --storage-class apply only to --provider existing")
        return cls.example_fields()

    @model_validator(mode="after")
    def _check_storage_and_gpus(self) -> Self:
        if not self.gpus:
            raise ValueError(f"provider {self.provider} needs gpus: list at least one")
        if self.storage.nfs or self.storage.storage_class:
            raise ValueError("remove storage.nfs and storage.storage_class: in a cloud, `labctl up` creates the share")
        for name, gpu in self.gpus.items():
            if not self.has_zone(gpu.zone):
                raise ValueError(f"gpus.{name}.zone: {gpu.zone} is not a zone of {self.region}")
        return self

    def has_zone(self, zone: str) -> bool:
        """Usually a zone's name is the region's name and a letter."""
        return zone[:-1].removesuffix("-") == self.region and "a" <= zone[-1] <= "z"

    @property
    def location(self) -> str:
        return f"at {self.provider}, {self.region}"

    def kube_context(self, lab_file: Path) -> tuple[str, Path]:
        if not (kubeconfig := private_folder(lab_file) / "kubeconfig").exists():
            raise LabError(f"the lab in {lab_file} has no cluster yet; run `labctl up` to create it")
        return self.name, kubeconfig

    def for_pods(self) -> str:
        # `up` fills in the share's address, which a cloud's lab.yaml must not contain.
        return Lab.for_pods(self.model_copy(update={"storage": Storage()}))
