"""In place of Argo's controller: runs a workflow's steps as pods, with only the features that labctl uses."""

import collections
import contextlib
import json
import re
import secrets
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import kubernetes

kubernetes.config.load_incluster_config()
NAMESPACE = sys.argv[1]
WORKFLOWS = ("argoproj.io", "v1alpha1", NAMESPACE, "workflows")
core, custom = kubernetes.client.CoreV1Api(), kubernetes.client.CustomObjectsApi()
holders, turn = collections.Counter(), threading.Lock()
current = {}


class Run:
    def __init__(self, workflow):
        self.metadata, self.spec, self.name = workflow["metadata"], workflow["spec"], workflow["metadata"]["name"]
        self.deadline_s = time.time() + self.spec.get("activeDeadlineSeconds", 1e9)
        self.exiting = False

    def shutdown(self):
        return current[self.name]["spec"].get("shutdown") if self.name in current else "Terminate"

    def stopped(self):
        return not self.exiting and (self.shutdown() or time.time() > self.deadline_s)

    def set_status(self, **status):
        with contextlib.suppress(kubernetes.client.ApiException):
            patch = {"status": status}
            custom.patch_namespaced_custom_object(
                *WORKFLOWS, self.name, patch, _content_type="application/merge-patch+json"
            )

    def note(self, node, phase, message="", lock=None):
        waiting = lock and {"waiting": lock}
        self.set_status(
            nodes={node: {"name": node, "phase": phase, "message": message, "synchronizationStatus": waiting}}
        )

    def run(self):
        self.set_status(phase="Running", startedAt=datetime.now(UTC).isoformat())
        ok = self.call(self.spec["entrypoint"], self.name, {})
        if "onExit" in self.spec and self.shutdown() != "Terminate":
            self.exiting = True
            ok &= self.call(self.spec["onExit"], f"{self.name}.onExit", {})
        self.set_status(phase="Succeeded" if ok else "Failed")

    def substituted(self, value, arguments):
        names = {f"inputs.parameters.{each['name']}": each["value"] for each in arguments.get("parameters", [])}
        names |= {f"workflow.parameters.{each['name']}": each["value"] for each in self.spec["arguments"]["parameters"]}
        names["workflow.name"] = self.name
        return json.loads(
            re.sub(r"\{\{([\w.]+)\}\}", lambda match: json.dumps(names[match[1]])[1:-1], json.dumps(value))
        )

    def call(self, name, node, arguments):
        template = self.substituted(next(each for each in self.spec["templates"] if each["name"] == name), arguments)
        with self.holding(template.get("synchronization", {}), node):
            self.note(node, "Running")
            if "dag" in template:
                tasks, done = template["dag"]["tasks"], {}
                with ThreadPoolExecutor(len(tasks)) as pool:
                    for task in tasks:
                        before = [done[name] for name in re.findall(r"(?<![\w.-])[\w-]+", task.get("depends", ""))]
                        done[task["name"]] = pool.submit(self.task, task, before, node)
                ok, message = all(future.result() for future in done.values()), ""
            elif "steps" in template:
                ((step,),) = template["steps"]
                ok, message = self.call(step["template"], f"{node}[0].{step['name']}", step["arguments"]), ""
            else:
                for attempt in range(1 + int(template.get("retryStrategy", {}).get("limit", 0))):
                    code, message = self.pod(template, f"{node}({attempt})")
                    if code in (0, 1, 2) or self.stopped():
                        break
                ok = code == 0
        self.note(node, "Succeeded" if ok else "Failed", message)
        return ok

    def task(self, task, before, node):
        ready = all([each.result() for each in before]) or ".Failed" in task["depends"]  # noqa: C419
        return ready and self.call(task["template"], f"{node}.{task['name']}", task.get("arguments", {}))

    @contextlib.contextmanager
    def holding(self, locks, node):
        limits = {lock["name"]: 1 for lock in locks.get("mutexes", [])}
        for reference in (lock["configMapKeyRef"] for lock in locks.get("semaphores", [])):
            data = core.read_namespaced_config_map(reference["name"], NAMESPACE).data
            limits[reference["key"]] = int(data[reference["key"]])
        self.note(node, "Pending", "Waiting for a lock", next(iter(limits), None))
        while True:
            with turn:
                if all(holders[key] < limit for key, limit in limits.items()) or self.stopped():
                    holders.update(limits.keys())
                    break
            time.sleep(0.2)
        try:
            yield
        finally:
            holders.subtract(limits.keys())

    def pod(self, template, node):
        if self.stopped():
            return None, "stopped"
        name = f"{self.name}-{template['name']}-{secrets.token_hex(3)}"
        owner = {
            "apiVersion": "argoproj.io/v1alpha1",
            "kind": "Workflow",
            "name": self.name,
            "uid": self.metadata["uid"],
        }
        metadata = self.substituted(self.spec["podMetadata"], {}) | {"name": name, "ownerReferences": [owner]}
        metadata["labels"] |= template.get("metadata", {}).get("labels", {})
        metadata["annotations"] = {"workflows.argoproj.io/node-name": node}
        spec = {key: self.spec[key] for key in ("serviceAccountName", "securityContext", "volumes")}
        spec |= {key: template[key] for key in ("nodeSelector", "tolerations") if key in template}
        spec |= {"restartPolicy": "Never", "containers": [template["container"] | {"name": "main"}]}
        core.create_namespaced_pod(NAMESPACE, {"metadata": metadata, "spec": spec})
        with contextlib.suppress(kubernetes.client.ApiException):
            while (status := core.read_namespaced_pod(name, NAMESPACE).status).phase in ("Pending", "Running"):
                if self.stopped():
                    core.delete_namespaced_pod(name, NAMESPACE)
                time.sleep(0.3)
            if ended := status.container_statuses and status.container_statuses[0].state.terminated:
                return ended.exit_code, f"main: Error (exit code {ended.exit_code}): {ended.message}" * bool(
                    ended.exit_code
                )
        return None, "pod deleted"


while True:
    known = current
    current = {each["metadata"]["name"]: each for each in custom.list_namespaced_custom_object(*WORKFLOWS)["items"]}
    for name in current.keys() - known.keys():
        threading.Thread(target=Run(current[name]).run).start()
    time.sleep(0.3)
