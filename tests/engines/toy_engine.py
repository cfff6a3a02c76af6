"""A made-up engine: all that one needs besides its line in the table."""

import sys
from pathlib import Path

from labctl.engines.engine import ManagedEngine
from labctl.engines.launcher import Launcher
from labctl.system.crash_patterns import CrashPatterns

ROOT = Path(__file__).parents[2]
MANIFEST = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: << engine.release >>, labels: << engine.labels >>}
spec:
  template:
    spec:
      nodeSelector: << placement.node_selector >>
      containers:
        - command: [toy, << engine.weights >>, << engine.settings.max_num_seqs >>, << engine.port >>]
          resources: {requests: << engine.resources >>}
"""


class ToyLauncher(Launcher):
    def command(self, settings, port, scratch):
        if settings.get("threads") == 13:
            return ["sh", "-c", "echo 'TOY PANIC: unlucky'; echo goodbye; exit 3"]
        self.environment = {"PYTHONPATH": str(ROOT)}
        options = [f"--alias={self.spec.model[0]}", f"--port={port}", f"--parallel={settings['max_num_seqs']}"]
        return [sys.executable, "-m", "tests.standins.llama_server", *options]


class Toy(ManagedEngine):
    name, title = "toy", "Toy"
    runs_locally = runs_on_cluster = True
    manifest = "kubernetes/toy/engine"
    crash_patterns = CrashPatterns(causes=("TOY PANIC: (.*)",))

    def launcher(self, spec, model, say):
        return ToyLauncher(spec, model, say)
