"""Terraform or OpenTofu, on a private copy of one of the modules in terraform/."""

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from labctl.adapters import bundle, commands, programs
from labctl.core.errors import LabError

_PROGRESS = re.compile(r": (Creating\.\.\.|Destroying\.\.\.|Modifying\.\.\.|\w+ complete after)|Still .*\dm0s elapsed")


class Change(NamedTuple):
    address: str
    # create, update, delete or replace.
    action: str


def variables_of(module: str) -> list[str]:
    source = (bundle.ROOT / "terraform" / module / "variables.tf").read_text(encoding="utf-8")
    return re.findall(r'^variable "(\w+)"', source, re.MULTILINE)


def resources(folder: Path) -> list[str]:
    """The types of what the state in `folder` holds."""
    state = folder / "terraform.tfstate"
    held = json.loads(state.read_bytes() or b"{}").get("resources", []) if state.exists() else []
    return [resource["type"] for resource in held if resource["mode"] == "managed" and resource["instances"]]


class Terraform:
    def __init__(self, module: str, folder: Path, say: Callable[[str], None]) -> None:
        self._folder, self._say = folder, say
        self._program = shutil.which("terraform") or programs.find("tofu", say)
        folder.mkdir(mode=0o700, exist_ok=True)
        for stale in folder.glob("*.tf"):
            if not stale.name.endswith("override.tf"):
                stale.unlink()
        for source in (bundle.ROOT / "terraform" / module).glob("*.tf"):
            shutil.copyfile(source, folder / source.name)
        self._run("init", "-input=false")

    def plan(self, variables: Mapping[str, Any] | None, destroy: bool = False) -> list[Change]:
        """Saves the plan for `apply`. With no variables, those of the last plan stand."""
        if variables is not None:
            (self._folder / "lab.auto.tfvars.json").write_text(json.dumps(variables, indent=2))
        self._run("plan", "-input=false", "-out=plan", *["-destroy"] * destroy)
        planned = json.loads(self._run("show", "-json", "plan")).get("resource_changes", [])
        return [
            Change(each["address"], "replace" if len(actions) > 1 else actions[0])
            for each in planned
            if (actions := each["change"]["actions"]) not in (["no-op"], ["read"])
        ]

    def apply(self) -> None:
        # Into a file, not a pipe: if labctl is killed, Terraform must live to record what it has made.
        log = self._folder / "apply.log"
        command = [self._program, "apply", "-no-color", "-input=false", "plan"]
        with (
            log.open("wb") as output,
            log.open(errors="replace") as lines,
            commands.started(command, stdout=output, stderr=output, **self._options) as child,
        ):
            while (line := lines.readline()) or child.poll() is None:
                if _PROGRESS.search(line):
                    self._say(re.sub(r" \[id=.*?\]$", "", line.strip()))
                commands.pause(0 if line else 0.2)
        if child.returncode:
            text = log.read_text(errors="replace")
            raise LabError(f"Terraform failed; see {log}:\n  {commands.last_lines(text[text.find('Error:') :], 20)}")

    def outputs(self) -> dict[str, str]:
        return {name: output["value"] for name, output in json.loads(self._run("output", "-json")).items()}

    @property
    def _options(self) -> dict[str, Any]:
        # These would move the state, or add to the plan that the user agreed to.
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("TF_CLI_ARGS", "TF_WORKSPACE", "TF_DATA"))
        }
        return {"cwd": self._folder, "env": inherited | {"TF_IN_AUTOMATION": "1"}, "umask": 0o077}

    def _run(self, verb: str, *arguments: str) -> str:
        what = f"run `{Path(self._program).name} {verb}` in {self._folder}"
        return commands.run([self._program, verb, "-no-color", *arguments], what, **self._options)
