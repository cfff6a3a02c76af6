"""The table of studies, and how to get the spec of a file, a Benchmark resource, a run or a workflow."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from labctl.core.errors import InputError
from labctl.core.notation import flag
from labctl.spec.base import Spec
from labctl.spec.value_types import DEFAULT_MAX_DURATION_S
from labctl.studies.batch import Batch
from labctl.studies.bench import Bench
from labctl.studies.calibrate import Calibrate
from labctl.studies.estimate import Estimate
from labctl.studies.quality.quality_study import Quality
from labctl.studies.serve import Serve
from labctl.studies.size import Confirm, Size
from labctl.studies.study_types import LoadStudy, Study
from labctl.studies.tune import Tune

if TYPE_CHECKING:
    from labctl.core.results import Run
    from labctl.kube.client import Object

STUDIES: dict[str, type[Spec]] = {
    each.name: each for each in (Bench, Calibrate, Size, Confirm, Tune, Quality, Estimate, Batch, Serve)
}

S = TypeVar("S", bound=Spec)


def parse_spec(study: type[S], options: Mapping[str, Any], file: Mapping[str, Any] | None = None) -> S:
    """A file may also hold the fields of other studies, if they have their defaults, as a stored spec may."""
    fields = _upgraded(study, file or {})
    for other in STUDIES.values():
        for name in sorted((fields.keys() & other.fields.keys()) - study.options().keys()):
            if fields.pop(name) not in (None, other.fields[name].default):
                raise InputError(f"{flag(name)} does not apply to {study.name}")
    return study.parse(options, fields)


def _upgraded(study: type[Spec], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Earlier releases stored every field with each run, and the default limit where the user gave none."""
    fields = {name: value for name, value in stored.items() if name != "study"}
    has_other_studies_fields = fields.keys() - study.options().keys()
    predates_studies = "study" not in stored and fields.keys() >= {"rate", "concurrency"}
    if (has_other_studies_fields or predates_studies) and fields.get("max_duration") == DEFAULT_MAX_DURATION_S:
        del fields["max_duration"]
    return fields


def resource_studies() -> dict[str, type[LoadStudy]]:
    """The studies that a Benchmark resource can name."""
    return {name: each for name, each in STUDIES.items() if issubclass(each, LoadStudy) and each.name == each.command}


def parse_resource(fields: Mapping[str, Any]) -> LoadStudy:
    """The spec of a Benchmark resource."""
    known = resource_studies()
    if not (study := known.get(str(fields.get("study", Bench.name)).strip().lower())):
        raise InputError(f"study must be one of {', '.join(known)}")
    return parse_spec(study, {}, fields)


def resource_schema() -> dict[str, dict[str, Any]]:
    """The fields of the CRD. One that can be written in several ways has no type there; `parse_resource` checks it."""
    known = resource_studies()
    schemas: dict[str, dict[str, Any]] = {"study": {"type": "string", "description": f"One of {', '.join(known)}."}}
    for study in known.values():
        for name, option in study.options().items():
            schema = study.json_schema(name)
            kind = schema.get("anyOf", [schema])[0].get("type")
            typed = {"type": kind} if kind in ("integer", "boolean", "string") else {_ANY_TYPE: True}
            schemas.setdefault(name, {"description": option.help, **typed})
    del schemas["results"]
    return schemas


_ANY_TYPE = "x-kubernetes-preserve-unknown-fields"


def study_of(run: "Run") -> type[LoadStudy]:
    """The class of a run's study, which is quicker to get than its spec. A later release's study is a `LoadStudy`."""
    study = STUDIES.get(run.study, LoadStudy)
    assert issubclass(study, LoadStudy)
    return study


def spec_of(run: "Run") -> LoadStudy:
    """The spec that a run was measured with. A study of a later release is read as a benchmark."""
    study = study_of(run) if run.study in STUDIES else Bench
    return study.restore(_upgraded(study, run.spec))


def spec_of_workflow(workflow: "Object") -> Study:
    from labctl.cluster.workflow import spec_fields

    fields = spec_fields(workflow)
    study = STUDIES[fields.get("study", Bench.name)]
    assert issubclass(study, Study)
    return study.restore(fields)
