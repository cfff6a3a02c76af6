"""Runs Terraform or OpenTofu on a private copy of one of the modules in terraform/."""

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from labctl.core.errors import LabError
from labctl.files.atomic import write
from labctl.system import bundle, processes, programs

_PROGRESS = re.compile(r": (Creating\.\.\.|Destroying\.\.\.|Modifying\.\.\.|\w+ complete after)|Still .*\dm0s elapsed")
# Terraform reads this file automatically.
_VARIABLES = "lab.auto.tfvars.json"
# This file lists the resources whose creation failed or was interrupted.
_UNFINISHED = "unrecorded"


class Change(NamedTuple):
    address: str
    # create, update, delete or replace.
    action: str
    # Whether it is replaced because its creation failed.
    tainted: bool = False

    def __str__(self) -> str:
        return f"  {self.action:<8}{self.address}"


def variables_of(module: str) -> list[str]:
    source = (bundle.ROOT / "terraform" / module / "variables.tf").read_text(encoding="utf-8")
    return re.findall(r'^variable "(\w+)"', source, re.MULTILINE)


def resources(folder: Path) -> list[str]:
    """The types of the resources in the state in `folder`."""
    state = folder / "terraform.tfstate"
    recorded = json.loads(state.read_bytes() or b"{}").get("resources", []) if state.exists() else []
    return [resource["type"] for resource in recorded if resource["mode"] == "managed" and resource["instances"]]


def unfinished(folder: Path) -> list[str]:
    path = folder / _UNFINISHED
    return sorted(set(path.read_text().splitlines())) if path.exists() else []


def _being_created(log: Path) -> list[str]:
    text = log.read_text(errors="replace")
    return [
        each for each in re.findall(r"(?m)^(.+): Creating\.\.\.$", text) if f"{each}: Creation complete" not in text
    ]


class Terraform:
    def __init__(self, module: str, folder: Path, say: Callable[[str], None]) -> None:
        self._folder, self._say, self._planned = folder, say, dict[str, Any]()
        self._program = shutil.which("terraform") or programs.find("tofu", say)
        folder.mkdir(mode=0o700, exist_ok=True)
        for stale in folder.glob("*.tf"):
            if not stale.name.endswith("override.tf"):
                stale.unlink()
        for source in (bundle.ROOT / "terraform" / module).glob("*.tf"):
            shutil.copyfile(source, folder / source.name)
        self._run("init", "-input=false")

    def applied_variables(self) -> dict[str, Any]:
        """The variables of the last plan that was applied."""
        path = self._folder / _VARIABLES
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def plan(self, variables: Mapping[str, Any] | None, destroy: bool = False) -> list[Change]:
        """Saves the plan for `apply`. Without `variables`, it uses those that were last applied."""
        applied = self.applied_variables()
        self._planned = applied if variables is None else dict(variables)
        self._write_variables(self._planned)
        try:
            self._run("plan", "-input=false", "-out=plan", *(["-destroy"] if destroy else []))
        finally:
            self._write_variables(applied)  # A wrong value must not prevent a later destroy.
        planned = json.loads(self._run("show", "-json", "plan")).get("resource_changes", [])
        return [
            Change(
                each["address"],
                "replace" if len(actions) > 1 else actions[0],
                each.get("action_reason") == "replace_because_tainted",
            )
            for each in planned
            if (actions := each["change"]["actions"]) not in (["no-op"], ["read"])
        ]

    def refresh(self) -> None:
        self._run("apply", "-input=false", "-refresh-only", "-auto-approve")

    def apply(self, slow_types: tuple[str, ...]) -> None:
        """While a resource of one of the `slow_types` is being created, the first Ctrl-C lets Terraform finish."""
        # The output goes to a file, not a pipe: if labctl is killed, Terraform must survive to save its state.
        log = self._folder / "apply.log"
        command = [self._program, "apply", "-no-color", "-input=false", "plan"]

        def follow() -> None:
            while (line := lines.readline()) or child.poll() is None:
                if _PROGRESS.search(line):
                    self._say(re.sub(r" \[id=.*?\]$", "", line.strip()))
                processes.pause(0 if line else 0.2)

        self._write_variables(self._planned)
        with log.open("wb") as output, log.open(errors="replace") as lines:
            try:
                with processes.Process(command, stdout=output, stderr=output, **self._options) as child:
                    try:
                        follow()
                    except KeyboardInterrupt:
                        if slow := [each for each in _being_created(log) if each.startswith(slow_types)]:
                            self._say(
                                f"Letting Terraform finish, because it would lose track of {slow[0]}. "
                                "Press Ctrl-C again to stop it now."
                            )
                            follow()
                        raise
            finally:
                write(self._folder / _UNFINISHED, "\n".join([*unfinished(self._folder), *_being_created(log)]))
        if child.returncode:
            text = log.read_text(errors="replace")
            raise LabError(f"Terraform failed; see {log}:\n  {processes.last_lines(text[text.find('Error:') :], 20)}")

    def outputs(self) -> dict[str, str]:
        return {name: output["value"] for name, output in json.loads(self._run("output", "-json")).items()}

    def _write_variables(self, variables: Mapping[str, Any]) -> None:
        write(self._folder / _VARIABLES, json.dumps(variables, indent=2))

    @property
    def _options(self) -> dict[str, Any]:
        # These variables would move the state, or change the plan that the user agreed to.
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("TF_CLI_ARGS", "TF_WORKSPACE", "TF_DATA"))
        }
        return {"cwd": self._folder, "env": inherited | {"TF_IN_AUTOMATION": "1"}, "umask": 0o077}

    def _run(self, verb: str, *arguments: str) -> str:
        action = f"run `{Path(self._program).name} {verb}` in {self._folder}"
        return processes.run([self._program, verb, "-no-color", *arguments], action, **self._options)
