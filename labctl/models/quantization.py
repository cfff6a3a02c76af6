"""Says in which format each matrix of a checkpoint is stored, from its `quantization_config`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from labctl.core.errors import InputError
from labctl.models.config_fields import not_modelled
from labctl.models.layers import Matrix

# The paths under which checkpoints keep the language model's layers, and its output layer.
_LAYER_PATHS = ("model.", "model.language_model.", "language_model.model.")
_HEAD_PATHS = ("", "language_model.")
_EXCLUSIONS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
# These select matrices, or give them other formats, in ways that are not modelled.
_OTHER_SELECTIONS = ("extra_config", "modules_in_block_to_quantize", "sparsity_config")
_OUTSIDE_THE_LANGUAGE_MODEL = re.compile("visual|vision|audio|projector|mtp")


class WeightFormat(NamedTuple):
    # For each weight, with its share of the scales.
    bits: float
    # The bits with which a GPU multiplies, if it can. It is 16 where only the weights are quantised.
    compute_bits: Literal[4, 8, 16] = 16
    # Whether the checkpoint has one scale for a matrix's inputs, so that none is computed in a step.
    has_fixed_input_scale: bool = False


_EIGHT_BITS = WeightFormat(8, 8)
_FOUR_BITS = WeightFormat(4.25)
# By a part of the name that vLLM, ModelOpt or a checkpoint uses. The first match wins.
_FORMATS = {
    "mxfp4": _FOUR_BITS, "w4a16_nvfp4": WeightFormat(4.5), "fp4": WeightFormat(4.5, 4), "w4a8": _FOUR_BITS,
    "mxfp8": WeightFormat(8.25, 8), "fp8": _EIGHT_BITS, "int8": _EIGHT_BITS, "w8a8": _EIGHT_BITS,
    "q8_0": WeightFormat(8.5), "q4_0": WeightFormat(4.5), "awq": _FOUR_BITS, "gptq": _FOUR_BITS, "int4": _FOUR_BITS,
    "nf4": _FOUR_BITS, "bitsandbytes": _FOUR_BITS, "w4a16": _FOUR_BITS,
}  # fmt: skip


def format_named(quantization: str) -> WeightFormat | None:
    """The format of a name such as awq_marlin or modelopt_fp4. None means that the weights are not quantised."""
    name = quantization.lower()
    if name in ("", "f16", "none"):
        return None
    if known := next((each for part, each in _FORMATS.items() if part in name), None):
        return known
    raise InputError(f"labctl does not know the size of weights with the quantization {quantization}")


class StoredQuantization:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.method = str(config.get("quant_algo") or config.get("quant_method") or ("bitsandbytes" if config else ""))
        self.has_fp8_cache = _has_fp8_cache(config)
        self._config = config
        # Pairs of the matrices that are named and their format, and the format of all others.
        self._targets: dict[WeightFormat | None, list[str]] = {}
        self._default: WeightFormat | None = None
        if layers := config.get("quantized_layers"):
            for name, each in layers.items():
                self._targets.setdefault(format_named(each.get("quant_algo")), []).append(name)
        elif groups := config.get("config_groups"):
            for group in groups.values():
                targets = group.get("targets") or ["Linear"]
                self._targets.setdefault(_format_of_group(group), []).extend(set(targets) - {"Linear"})
                self._default = _format_of_group(group) if "Linear" in targets else self._default
        elif bits := config.get("bits"):  # AWQ, GPTQ and AutoRound keep a scale and a zero point for each group.
            group_size = config.get("group_size") or 128
            self._default = WeightFormat(_checked(bits) + ((16 + bits) / group_size if group_size > 0 else 0))
        elif config.get("quant_algo") == "FP8" or config.get("activation_scheme") == "static":
            self._default = _EIGHT_BITS._replace(has_fixed_input_scale=True)
        elif config:
            self._default = WeightFormat(8) if config.get("load_in_8bit") else format_named(self.method)
        excluded = [name for key in _EXCLUSIONS for name in config.get(key) or ()]
        excluded += [f"re:{rule[2:]}" for rule in config.get("dynamic") or () if rule.startswith("-:")]
        self._excluded = _pattern(excluded)
        self._patterns = {each: _pattern(names) for each, names in self._targets.items()}

    def format_of(self, matrix: Matrix) -> WeightFormat | None:
        """None if the matrix is not quantised."""
        names = _full_names(matrix)
        if not self.method or matrix.role in ("router", "embedding") or any(map(self._excluded.search, names)):
            return None
        for each, pattern in self._patterns.items():
            if any(map(pattern.search, names)):
                return each
        if matrix.role == "head":
            return self._default if self._config.get("lm_head") else None
        return None if self.method == "mxfp4" and matrix.role != "expert" else self._default

    def unknown_selection(self, matrices: Iterable[Matrix]) -> str | None:
        """A part of the config that selects matrices, if it is not known which ones."""
        if other := next((name for name in _OTHER_SELECTIONS if self._config.get(name)), None):
            return f"quantization_config.{other}"
        if not all(rule.startswith("-:") for rule in self._config.get("dynamic") or ()):
            return "quantization_config.dynamic"
        names = [name for matrix in matrices for name in _full_names(matrix)]
        # One target stands for all that differ only in the number of their layer or expert.
        kinds = {re.sub(r"\d+", "", target): target for each in self._targets.values() for target in each[::-1]}
        for target in kinds.values():
            if not _OUTSIDE_THE_LANGUAGE_MODEL.search(target) and not any(map(_pattern([target]).search, names)):
                return f"the quantization target {target}"
        return None


def _checked(bits: Any) -> float:
    if type(bits) not in (int, float) or not 1 <= bits <= 16:
        raise InputError("its quantization_config gives no usable number of bits")
    return float(bits)


def _format_of_group(group: Mapping[str, Any]) -> WeightFormat | None:
    """A group of compressed-tensors or ModelOpt. 4-bit floats have 8-bit scales, and the others 16-bit scales."""
    if not (weights := group.get("weights")):
        return None
    bits, group_size = _checked(weights.get("num_bits")), weights.get("group_size") or 0
    scale_bits = 8 if (bits, weights.get("type")) == (4, "float") else 16
    inputs = group.get("input_activations") or {}
    input_bits = inputs.get("num_bits")
    return WeightFormat(
        bits + (scale_bits / group_size if group_size > 0 else 0),
        input_bits if input_bits in (4, 8) else 16,
        input_bits == 8 and inputs.get("dynamic") is False,
    )


def _has_fp8_cache(config: Mapping[str, Any]) -> bool:
    """vLLM follows the checkpoint when `kv_cache_dtype` is auto."""
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if scheme and not (scheme.get("num_bits") == 8 if isinstance(scheme, dict) else str(scheme).upper() == "FP8"):
        raise not_modelled("a kv_cache_scheme other than FP8")
    return bool(scheme)


def _full_names(matrix: Matrix) -> list[str]:
    return [path + matrix.name for path in (_HEAD_PATHS if matrix.role == "head" else _LAYER_PATHS)]


def _pattern(names: Sequence[str]) -> re.Pattern[str]:
    """Each name is a regular expression after `re:`, or else whole parts of a dotted path, in which * is a wildcard."""
    expressions = [f"^(?:{name[3:]})" for name in names if name.startswith("re:")]
    if paths := [re.escape(name.strip(".")).replace(r"\*", ".*") for name in names if not name.startswith("re:")]:
        expressions.append(rf"(?:^|\.)(?:{'|'.join(paths)})(?:\.|$)")
    try:
        return re.compile("|".join(expressions) or "$^")
    except re.error as error:
        raise InputError(f"its quantization_config has a pattern that is not valid: {error}") from None
