"""Reads the fields of a language model's config.json, and finds those that change memory but were never read.

New architectures appear every month, so a list of unsupported ones would always be out of date. Instead, a field is
refused if its name says that it describes a layer, and no rule of labctl has looked at it.
"""

import re
from collections.abc import Mapping
from typing import Any

from labctl.core.errors import InputError

_DESCRIBES_A_LAYER = re.compile(
    "expert|moe|mamba|ssm|linear|conv|attention|attn|window|layer|kv|lora|index|sparse|state|recurrent|hybrid|block"
    "|head|ffn|mlp|width|encoder|^hc_|_dim|_size|_rank"
)
# These change the arithmetic or the training, add next to no weights, or describe layers that vLLM loads only for
# speculative decoding.
_LEAVES_MEMORY_ALONE = re.compile(
    "drop|bias|eps|norm|scal|softcap|softmax|multiplier|temperature|rope|rotary|loss|init|_act|activation|impl|router"
    "|token_index|ignore_index|no_repeat|bidirectional|upcast|parallel_attn|clip|mtp|nextn|^ep_size$|^output_|^_"
)


def not_modelled(feature: str) -> InputError:
    return InputError(f"its config has {feature}, and labctl cannot estimate how that changes memory")


class ConfigFields:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.model_type = str(config.get("model_type", ""))
        self._config = config
        self._read: set[str] = set()

    def get(self, *names: str) -> Any:
        """The first of these fields that is set. They are different names for one thing."""
        self._read.update(names)
        return next((self._config[name] for name in names if self._config.get(name)), None)

    def is_false(self, name: str) -> bool:
        self._read.add(name)
        return self._config.get(name) is False

    def number(self, *names: str, default: int | None = None) -> int:
        value = self.get(*names) or default
        if type(value) is not int or not 0 <= value < 10**8:
            raise InputError(f"its config.json gives no usable {names[0]}")
        return value

    def of_layer(self, name: str, layer: int) -> Any:
        """The entry for one layer of a field that has one for each, or None if the field is not set."""
        if (values := self.get(name)) and not (isinstance(values, list) and layer < len(values)):
            raise InputError(f"its config.json gives no usable {name}")
        return values and values[layer]

    def refuse_unread(self, names: Mapping[str, Any]) -> None:
        unread = [name for name, value in names.items() if value and name not in self._read]
        if unknown := [
            name for name in unread if _DESCRIBES_A_LAYER.search(name) and not _LEAVES_MEMORY_ALONE.search(name)
        ]:
            raise not_modelled(", ".join(unknown[:4]))
