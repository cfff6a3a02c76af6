"""The options that make one command measure several candidates: --vary, --engine A,B and --url NAME=URL."""

import itertools
import math
import re
from collections.abc import Collection
from typing import Annotated, Any, NamedTuple, Self

from labctl.core import gpus, notation
from labctl.core.errors import InputError
from labctl.core.notation import flag
from labctl.core.validation import Check
from labctl.spec.base import Section, internal, option
from labctl.spec.target import EndpointOptions
from labctl.spec.value_types import JsonFields, Url, checked_url

# The most runs in a matrix. Each starts an engine, so a larger one is more likely a mistake than a plan.
MAX_RUNS = 100
# The keys of --vary that make workloads. Every other key is an engine setting.
LENGTHS = ("input_tokens", "output_tokens")
# A plain URL cannot match, because its first `=` comes after a `/` or a `?`.
_NAMED_URL = re.compile(r"([^=/?:]*)=(.*)", re.DOTALL)
_MAX_VALUE_CHARACTERS = 24


def _varied_values(given: Any) -> dict[str, list[Any]]:
    varied = {}
    for name, each in notation.pairs(given).items():
        values = notation.json_values(each) if isinstance(each, str) else notation.listed(each)
        if not values:
            raise ValueError(f"{name} has no values; write {name}=A,B")
        if len(set(map(notation.text_of, values))) < len(values):
            raise ValueError(f"{name} has the same value twice")
        varied[notation.key(name)] = values
    return varied


def _urls(given: Any) -> str | dict[str, str]:
    """No error repeats a URL, because its query may hold a secret."""
    items = notation.listed(given)
    if not items or not all(isinstance(each, dict) or _NAMED_URL.fullmatch(str(each)) for each in items):
        if len(items) != 1:
            raise ValueError("a URL without a name is given more than once, or beside others; write each as NAME=URL")
        return checked_url(str(items[0]).strip())
    urls: dict[str, str] = {}
    for typed, url in notation.pairs(items).items():
        if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,35}", name := str(typed).lower()) or name == "local":
            raise ValueError("a name has up to 36 letters, digits, dots, dashes or underscores, and is not `local`")
        if same := gpus.named(name, urls):
            raise ValueError(f"the names {same} and {name} are too similar; change one")
        urls[name] = checked_url(str(url).strip())
    return urls


class Combination(NamedTuple):
    """One engine, with one value for each key of --vary."""

    engine: str | None
    settings: dict[str, Any]
    lengths: dict[str, Any]


class MatrixOptions(EndpointOptions):
    """A spec with `vary`, a list as `engine` or a mapping as `url` is a matrix. `variants.variants_of` narrows it.

    A narrowed spec has one engine and one URL, as text. Only narrowed specs are checked by `check`, and only they may
    be passed to a site, an engine or an experiment.
    """

    url: Annotated[dict[str, str] | Url, Check(_urls)] | None = option(  # type: ignore[assignment]
        Section.MODEL,
        "[NAME=]URL",
        "Use an OpenAI-compatible endpoint that already runs. Repeatable, with names.",
        repeatable=True,
        one_of="site",
        sensitive=True,
        excludes=EndpointOptions.options()["url"].excludes,
    )
    vary: Annotated[JsonFields, Check(_varied_values)] = option(
        Section.MODEL,
        "KEY=A,B",
        "A run for each value of an engine setting, input_tokens or output_tokens. Repeatable.",
        default={},
        repeatable=True,
        sensitive=True,
    )
    # `MatrixSpec` offers it as an option, because this package does not know the engines.
    engine: list[str] | str | None = internal(None)  # type: ignore[assignment]

    def __init__(self, **values: Any) -> None:
        self._fill(values)
        self.check_matrix() if self.is_matrix else self.check()

    def _fill(self, values: dict[str, Any]) -> Self:
        """One engine or one named URL is stored as in a narrowed spec."""
        if isinstance(engines := values.get("engine"), list) and len(engines) == 1:
            values = values | {"engine": engines[0]}
        if isinstance(urls := values.get("url"), dict) and len(urls) == 1:
            ((name, url),) = urls.items()
            values = values | {"url": url, "url_name": name}
        return super()._fill(values)

    def as_file(self, names: Collection[str] | None = None) -> dict[str, Any]:
        values = super().as_file(names)
        return values | {"url": {self.url_name: self.url}} if self.url_name and "url" in values else values

    @property
    def is_matrix(self) -> bool:
        return bool(self.vary) or isinstance(self.engine, list) or isinstance(self.url, dict)

    @property
    def sites(self) -> list[str]:
        return list(self.url) if isinstance(self.url, dict) else super().sites

    @property
    def combinations(self) -> list[Combination]:
        """In the order given. The last key of --vary changes fastest."""
        found = []
        for engine, *values in itertools.product(notation.listed(self.engine), *self.vary.values()):
            chosen = dict(zip(self.vary, values, strict=True))
            lengths = {name: chosen.pop(name) for name in LENGTHS if name in chosen}
            found.append(Combination(engine, chosen, lengths))
        return found

    def changes_for(self, combination: Combination, site: str) -> dict[str, Any]:
        """The fields that leave only this combination and, of several endpoints, only this one."""
        engine, settings, lengths = combination
        names = {"engine": str(engine)} if isinstance(self.engine, list) else {}
        names |= {name: self.name_of(name, value) for name, value in settings.items()}
        changes = {
            "vary": {},
            "engine": engine,
            "set": self.set | {name: value for name, value in settings.items() if value is not None},
            "variant": " ".join(names.values()) or None,
            "varied": list(names),
            "workload": " ".join(self.name_of(*each) for each in lengths.items()) or None,
        }
        if isinstance(self.url, dict):
            changes |= {"url": self.url[site], "url_name": site, "price": self.price_on(site)}
        return changes | {name: self.validated(name, value, f"--vary {name}") for name, value in lengths.items()}

    def name_of(self, key: str, value: Any) -> str:
        """A value that is long, or may be a secret, is named by its place in the list, as in `key=#2`."""
        from labctl.core import redaction

        text = "default" if value is None else notation.text_of(value)
        is_public = redaction.public_fields({"set": {key: value}})["set"] == {key: value}
        if not is_public or not re.fullmatch(rf"[\w.:/+-]{{1,{_MAX_VALUE_CHARACTERS}}}", text, re.ASCII):
            return f"{key}=#{self.vary[key].index(value) + 1}"
        # A quantization, such as fp8, is known by its value alone.
        return text if key == "quantization" and value is not None else f"{key}={text}"

    def check_matrix(self) -> None:
        """Raises InputError if the options do not make a matrix, or if any part of it fails `check`."""
        counts = [len(self.model), len(self.sites), len(notation.listed(self.engine)), *map(len, self.vary.values())]
        if (runs := math.prod(counts)) > MAX_RUNS:
            raise InputError(f"this matrix has {runs:,} runs, and the limit is {MAX_RUNS}; give fewer values")
        for name in self.vary:
            if name in LENGTHS and name not in self.options():
                raise InputError(f"--vary {name} does not apply to {self.name}")
            if name in map(notation.key, self.set) or (name in LENGTHS and name in self.given):
                raise InputError(f"{name} is in --vary and in {flag(name if name in LENGTHS else 'set')}; keep one")
            if self.url and name not in LENGTHS:
                raise InputError(
                    f"--vary {name} does not apply with --url, where only {' and '.join(LENGTHS)} can vary; "
                    "to compare servers, give each as --url NAME=URL"
                )
        if self.url and isinstance(self.engine, list):
            raise InputError("--engine takes one name with --url; to compare servers, give each as --url NAME=URL")
        if isinstance(self.url, dict) and self.metrics_url:
            raise InputError("--metrics-url does not apply with several --url, because it is one server's page")
        for combination in self.combinations:
            for site in self.url if isinstance(self.url, dict) else [""]:
                self.changed(**self.changes_for(combination, site))
        self.check_prices()
