"""A real Kubernetes control plane, which needs no root."""

import contextlib
import os
import secrets

import trustme
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from labctl.engines.server_process import free_port
from labctl.kube.client import ApiError, Kube
from labctl.system.processes import BackgroundProcess
from tests.command import wait_until
from tests.testbed.tools import tool

SERVICES = "10.96.0.0/16"


class ControlPlane(contextlib.ExitStack):
    """Its kubeconfig's context is `test`. The current one leads nowhere, so nothing can work by using it."""

    def __init__(self, folder, address="127.0.0.1"):
        super().__init__()
        self.folder, self.address, self.port = folder, address, free_port()
        self.kubeconfig = folder / "kubeconfig"
        self._processes = []

    def start(self, program, *arguments, **environment):
        command = [str(tool(program) if "/" not in program else program), *map(str, arguments)]
        log = self.folder / f"{os.path.basename(program)}.log"  # noqa: PTH119
        process = BackgroundProcess(command, os.environ | environment, log)
        self._processes.append(process)
        self.callback(process.kill)

    def wait(self, condition, timeout_s=120):
        def met():
            assert not any(deaths := [process.exit_report() for process in self._processes]), deaths
            with contextlib.suppress(ApiError):
                return condition()

        return wait_until(met, timeout_s)

    def write_kubeconfig(self, path, token):
        cluster = {"server": f"https://{self.address}:{self.port}", "certificate-authority": f"{self.folder}/ca.pem"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {"name": "test", "cluster": cluster},
                {"name": "production", "cluster": {"server": "https://127.0.0.1:1"}},
            ],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": n, "context": {"cluster": n, "user": "test"}} for n in ("test", "production")],
            "current-context": "production",
        }
        path.write_text(yaml.safe_dump(config))
        (path.parent / f"{path.name}.daemons").write_text(yaml.safe_dump(config | {"current-context": "test"}))
        return path

    def boot(self):
        folder, token = self.folder, secrets.token_hex()
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        served = authority.issue_cert(self.address, "10.96.0.1", "kubernetes.default.svc")
        served.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        (folder / "accounts.key").write_bytes(key)
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        self.write_kubeconfig(self.kubeconfig, token)
        self.kube = Kube("default", "test", self.kubeconfig)
        self.as_daemon = f"--kubeconfig={self.kubeconfig}.daemons"

        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.start(
            "etcd",
            *(f"--data-dir={folder}/etcd", "--unsafe-no-fsync", f"--listen-peer-urls={peers}"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        )
        self.start(
            "kube-apiserver",
            *(f"--etcd-servers={etcd}", f"--secure-port={self.port}", f"--service-cluster-ip-range={SERVICES}"),
            *(f"--bind-address={self.address}", f"--advertise-address={self.address}", "--allow-privileged"),
            *(f"--tls-cert-file={folder}/server.pem", f"--tls-private-key-file={folder}/server.pem"),
            *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
            "--feature-gates=WatchList=false",  # This etcd is too old for it, and Argo's watches would stall.
            "--kubelet-preferred-address-types=InternalIP",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            *(["--endpoint-reconciler-type=none"] if self.address == "127.0.0.1" else []),
        )
        self.wait(lambda: self.kube.get("Namespace", "default") and self.kube.get("ClusterRole", "view"))
        quiet = (self.as_daemon, "--leader-elect=false", "--secure-port=0")
        self.start("kube-scheduler", *quiet)
        self.start(
            "kube-controller-manager",
            *(*quiet, f"--root-ca-file={folder}/ca.pem", f"--service-account-private-key-file={folder}/accounts.key"),
            *("--controllers=*,-node-lifecycle-controller", "--kube-api-qps=200", "--kube-api-burst=200"),
            f"--flex-volume-plugin-dir={folder}/flex",
        )
        self.wait(lambda: self.kube.get("ServiceAccount", "default"))
        return self
