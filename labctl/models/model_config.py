"""A model's config.json and the architecture that it describes, by the model's name."""

from collections.abc import Mapping
from typing import Any

from labctl.core.errors import InputError, LabError
from labctl.models import hub, lora
from labctl.models.architecture import ModelShape, shape_of


def read_config(model: str) -> dict[str, Any]:
    """For an adapter, the config of its base model."""
    try:
        return hub.config_of(model)
    except InputError as error:
        try:
            return hub.config_of(lora.base_of(hub.find(model)))
        except LabError:
            raise error from None


def shape_of_model(model: str, config: Mapping[str, Any]) -> ModelShape:
    """It also looks up the size of the model's weight files."""
    return checked_shape(model, config, hub.stored_bytes(model))


def checked_shape(model: str, config: Mapping[str, Any], stored_bytes: int | None) -> ModelShape:
    """Whatever is wrong with the config, it raises an InputError that names the model."""
    try:
        return shape_of(config, stored_bytes)
    except InputError as error:
        raise InputError(f"{model}: {error}") from None
    except (AttributeError, TypeError) as error:
        raise InputError(f"{model}: its config.json is not that of a language model ({error})") from None
