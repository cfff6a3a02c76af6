"""Lists the variants of a spec. Every site runs a study once for each of them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from labctl.core.errors import LabError
from labctl.core.notation import short_name
from labctl.spec.matrix import Combination, MatrixOptions
from labctl.spec.target import EngineOptions
from labctl.spec.value_types import MAX_SEED

S = TypeVar("S", bound=EngineOptions)
T = TypeVar("T")


class _Named(Protocol):
    @property
    def model(self) -> str: ...
    @property
    def gpu(self) -> str: ...
    @property
    def variant(self) -> str | None: ...
    @property
    def workload(self) -> str | None: ...


class Variant(NamedTuple, Generic[S]):
    """One model on one GPU or endpoint, with one engine, one set of settings and one workload. It becomes one run."""

    # What differs from the command's other variants, such as "l4 fp8 max_num_seqs=8". The only one has its site's name.
    name: str
    # Narrowed to this variant. `spec.set` includes the varied settings.
    spec: S
    # The settings that --vary gave it. None stands for the engine's default.
    settings: dict[str, Any]
    # The place of its engine, settings and lengths among the matrix's combinations. It is 0 without a matrix.
    combination: int

    @property
    def model(self) -> str:
        return self.spec.model[0]

    def is_measured_by(self, run: "_Named") -> bool:
        """For a run of the same command, or anything else that names a variant as a run does."""
        spec = self.spec
        return (run.model, run.gpu, run.variant, run.workload) == (self.model, spec.site, spec.variant, spec.workload)

    def misfit(self, reason: str) -> "Misfit":
        return Misfit(self.model, self.spec.site, reason, self.spec.variant, self.spec.workload)


class Misfit(NamedTuple):
    """A variant that is known not to run before it is started, and so has no run. The fields are as in `Run`."""

    model: str
    gpu: str
    reason: str
    variant: str | None = None
    workload: str | None = None

    def __str__(self) -> str:
        return f"{self.model} on {' '.join(filter(None, (self.gpu, self.variant, self.workload)))}: {self.reason}"


def variants_of(spec: S) -> list[Variant[S]]:
    """In the order given: by model, then GPU or endpoint, then engine, then each key of --vary.

    So the first variant has the first value of every option. A study without `MatrixOptions` has one variant for each
    model and GPU.
    """
    places = itertools.product(spec.model, spec.sites, range(combination_count(spec)))
    return [variant_of(spec, *place) for place in places]


def combination_count(spec: EngineOptions) -> int:
    return len(spec.combinations) if isinstance(spec, MatrixOptions) else 1


def variant_of(spec: S, model: str, site: str, combination: int = 0) -> Variant[S]:
    changes, settings = {}, {}
    if isinstance(spec, MatrixOptions) and spec.is_matrix:
        chosen = spec.combinations[combination]
        changes, settings = spec.changes_for(chosen, site) | _own_seed(spec, chosen, combination), chosen.settings
    narrowed = spec.narrowed(model, site, **changes)
    parts = [
        _model_name(model, spec.model) if len(spec.model) > 1 else None,
        site if len(spec.sites) > 1 else None,
        narrowed.variant,
        narrowed.workload,
    ]
    return Variant(" ".join(filter(None, parts)) or site, narrowed, settings, combination)


def _model_name(model: str, models: list[str]) -> str:
    is_unique = [short_name(each) for each in models].count(short_name(model)) == 1
    return short_name(model) if is_unique else model


def _own_seed(spec: MatrixOptions, chosen: Combination, number: int) -> dict[str, int]:
    """A server that already runs would answer one workload's prompts from what it cached of the one before."""
    seed = getattr(spec, "seed", None)
    return {"seed": (seed + number) % (MAX_SEED + 1)} if spec.url and chosen.lengths and seed is not None else {}


def check_each(
    variants: Sequence[Variant[S]], check: Callable[[Variant[S]], T]
) -> tuple[list[tuple[Variant[S], T]], list[Misfit]]:
    """The variants that pass, each with the result of `check`, and those that do not.

    If no variant of a model passes, the command itself is wrong, and the first error is raised.
    """
    passed, misfits = [], []
    for model in dict.fromkeys(each.model for each in variants):
        own, errors = [each for each in variants if each.model == model], []
        for variant in own:
            try:
                passed.append((variant, check(variant)))
            except LabError as error:
                errors.append(error)
                misfits.append(variant.misfit(str(error)))
        if len(errors) == len(own):
            raise errors[0]
    return passed, misfits
