"""Renders the YAML templates in kubernetes/ and workflows/.

A template writes `<< value >>` and `<% statement %>`, which leaves `{{ }}` to Argo and Grafana. Every
value goes in as a single YAML literal, so no text can change the structure around it.
"""

from typing import Any

import jinja2
import yaml

from labctl.system import bundle


class _NoAliasDumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


class _QuotingDumper(_NoAliasDumper):
    """Quotes every string."""


_QuotingDumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))


def literal(value: Any) -> str:
    """`value` as one line of YAML. JSON is not safe here: YAML reads surrogate pairs and U+2028 differently."""
    if isinstance(value, jinja2.Undefined):
        return str(value)  # Raises Jinja's error for an undefined name.
    return yaml.dump([value], Dumper=_QuotingDumper, default_flow_style=True, width=2**30, sort_keys=False)[1:-2]


def dump(document: Any) -> str:
    """YAML in block style, for people to read."""
    return yaml.dump(document, Dumper=_NoAliasDumper, sort_keys=False)


_ENVIRONMENT = jinja2.Environment(
    block_start_string="<%",
    block_end_string="%>",
    variable_start_string="<<",
    variable_end_string=">>",
    comment_start_string="<#",
    comment_end_string="#>",
    loader=jinja2.FileSystemLoader(bundle.ROOT),
    undefined=jinja2.StrictUndefined,
    finalize=literal,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, /, **values: Any) -> list[dict[str, Any]]:
    """The YAML documents that the template produces."""
    return documents(_ENVIRONMENT.get_template(f"{template}.yaml.j2").render(values))


def documents(text: str) -> list[dict[str, Any]]:
    return [document for document in yaml.load_all(text, _Loader) if document]


class _Loader(yaml.CSafeLoader):
    """Reads a bare `=`, which Prometheus's CRDs list among their operators, as text."""


_Loader.add_constructor("tag:yaml.org,2002:value", lambda loader, node: node.value)


def merged(base: Any, over: Any) -> Any:
    """Merges `over` into `base` recursively, as Helm merges values files."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merged(base.get(key), value) for key, value in over.items()}
