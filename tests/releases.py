from pathlib import Path

from labctl.engines import engine_of
from labctl.engines.release import Release
from labctl.models.lora import ModelFolders


def release_of(cluster, spec, folder, name="e-m", labels=None):
    """The release that the cluster site would install for the model in `folder`, for requests of 640 tokens."""
    engine, folders = engine_of(spec), ModelFolders(spec.model[0], str(folder), None, str(folder), None, "")
    settings = engine.sized_settings(spec, {}, 640, {})
    return Release(engine, cluster, spec, folders, settings, name, labels or {}, Path(folder, "scratch"))
