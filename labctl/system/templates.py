"""Renders the YAML templates in kubernetes/ and workflows/.

A template writes `<< value >>` and `<% statement %>`, which leaves `{{ }}` to Argo and Grafana. Every
value goes in as one whole YAML literal, so no text can change the structure around it.
"""

import functools
from typing import Any

import jinja2
import yaml

from labctl.system import bundle


class _Plain(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


class _Literal(_Plain):
    """Quotes every text."""


_Literal.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))


def literal(value: Any) -> str:
    """On one line. JSON would not do: YAML reads its surrogate pairs and its U+2028 otherwise."""
    if isinstance(value, jinja2.Undefined):
        return str(value)  # It raises.
    return yaml.dump([value], Dumper=_Literal, default_flow_style=True, width=2**30, sort_keys=False)[1:-2]


def dump(document: Any) -> str:
    """For people to read."""
    return yaml.dump(document, Dumper=_Plain, sort_keys=False)


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        "<%",
        "%>",
        "<<",
        ">>",
        "<#",
        "#>",
        loader=jinja2.FileSystemLoader(bundle.ROOT),
        undefined=jinja2.StrictUndefined,
        finalize=literal,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, /, **values: Any) -> list[dict[str, Any]]:
    """The template's documents."""
    text = _environment().get_template(f"{template}.yaml.j2").render(values)
    return documents(text)


def documents(text: str) -> list[dict[str, Any]]:
    return [document for document in yaml.load_all(text, _Loader) if document]


class _Loader(yaml.CSafeLoader):
    """Reads a bare `=`, which Prometheus's CRDs list among their operators, as text."""


_Loader.add_constructor("tag:yaml.org,2002:value", lambda loader, node: node.value)


def merged(base: Any, over: Any) -> Any:
    """As Helm lays one file of values over another."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merged(base.get(key), value) for key, value in over.items()}
