"""The docs and the help, against the real commands."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
import yaml

from labctl.cli.main import main
from labctl.core.notation import flag
from labctl.lab.config import Catalog
from labctl.lab.lab_file import parse_lab
from labctl.studies.study_table import STUDIES
from labctl.system.bundle import ROOT
from tests.specs import parse_spec

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(group=main, path=()):
    for name, command in group.commands.items():
        if not command.hidden:
            yield (*path, name), command
            if isinstance(command, click.Group):
                yield from commands(command, (*path, name))


COMMANDS = dict(commands())


def check(line, whole):
    """A `whole` line must parse; one in a sentence need only name a real command and its options."""
    words = shlex.split(line, comments=True)[1:]
    path = max((each for each in COMMANDS if tuple(words[: len(each)]) == each), key=len)
    command, rest = COMMANDS[path], words[len(path) :]
    assert {word for word in rest if word.startswith("-")} <= {
        "--help",
        *(o for p in command.params for o in p.opts),
    }, line
    if whole and (given := command.make_context(path[-1], rest).params).get("model") and "file" in given:
        spec = {name: value for name, value in given.items() if value and name in STUDIES[path[0]].options()}
        parse_spec(spec | {"study": path[0]})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_shows_only_real_commands_options_and_links(page):
    text = page.read_text()
    for line in re.findall(r"^ {4}(labctl .*)", text, re.MULTILINE):
        check(line, whole=True)
    for line in re.findall(r"`(labctl [^`]*)`", text):
        check(line, whole=False)
    known = {name for command in COMMANDS.values() for each in command.params for name in each.opts}
    foreign = {"--help", "--streaming", "--save-result", "--save-detailed", "--metrics", "--enable-metrics"}
    foreign |= {"--append-result", "--output-details"}
    if page.name == "engines.md":
        foreign |= {
            flag(name) for name in json.loads((ROOT / "labctl/engines/sglang/sglang_flags.json").read_text())["flags"]
        }
    assert set(re.findall(r"`(--[a-z-]+)", text)) <= known | foreign
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings], anchor


def test_the_docs_yaml_is_valid():
    blocks = [each for page in PAGES for each in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    for fields in map(yaml.safe_load, blocks):
        if "provider" in fields:
            assert parse_lab(fields, "docs").gpus
        elif "catalog" in fields:
            assert Catalog.model_validate(fields).cards
        elif "model" in fields or "spec" in fields:
            assert parse_spec({}, fields.get("spec", fields)).loads
        else:
            assert parse_spec({"study": "tune", "model": "m", "gpu": "l4", "slo": "ttft=1s", "space": fields}).space


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_help_has_an_example_and_fits_80_columns(labctl, path):
    text = labctl(f"{' '.join(path)} --help").stdout
    assert max(map(len, text.splitlines())) <= 80
    examples = re.findall(r"^ +(labctl .*)", re.sub(r"\\\n", "", text), re.MULTILINE)
    assert any(each.startswith(f"labctl {' '.join(path)}") for each in examples)
    for line in examples:
        check(line, whole=True)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("si", ["size"]),
        ("size --ti", ["--time-limit", "--timeout"]),
        ("bench --gpu l4,h1", ["l4,h100-pcie", "l4,h100-nvl", "l4,h100-sxm"]),
    ],
)
def test_bash_completes(labctl, typed, offered):
    script = f"""eval "$(_LABCTL_COMPLETE=bash_source labctl)"
    COMP_WORDS=(labctl {typed}); COMP_CWORD={typed.count(" ") + 1}
    _labctl_completion labctl; echo "${{COMPREPLY[@]}}" """
    environment = labctl.environment | {"PATH": f"{Path(sys.executable).parent}:{labctl.environment['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).split() == offered
