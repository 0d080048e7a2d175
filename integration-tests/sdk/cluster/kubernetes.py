"""etcd and kube-apiserver, with RBAC. No controller or kubelet runs, so this makes the pods of a workload itself."""

import json
import os
import secrets
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from nodes import unused_port

MANIFESTS = Path(__file__).parents[3] / "packaging/kubernetes"
NAMESPACE = "aenv"


def program(name: str) -> str:
    return f"{os.environ['AENV_KUBERNETES']}/{name}"


@contextmanager
def running(command: list[str], log: Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with (
        log.open("ab") as output,
        subprocess.Popen(["setpriv", "--pdeathsig=KILL", *command], stdout=output, stderr=output, **options) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


class Kubernetes:
    def __init__(self, folder: Path, url: str, token: str) -> None:
        self._folder, self._url = folder, url
        self._admin = self._config("admin", token)

    def _config(self, name: str, token: str) -> Path:
        authority = (self._folder / "apiserver.crt").read_bytes()
        (self._folder / "ca.crt").write_bytes(authority)
        cluster = {"server": self._url, "certificate-authority": str(self._folder / "ca.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name, "namespace": NAMESPACE}}],
            "current-context": "test",
        }
        (path := self._folder / f"{name}.json").write_text(json.dumps(config))
        return path

    def kubectl(self, *arguments: str, given: object = None, check: bool = True) -> str:
        command = [program("kubectl"), "--kubeconfig", self._admin, "--cache-dir", self._folder / "cache", *arguments]
        done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True, check=False)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def get(self, *what: str) -> Any:
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def config_of(self, account: str) -> Path:
        return self._config(account, self.kubectl("create", "token", account, "--duration=24h").strip())

    def add_pod(self, workload: str, name: str, address: str) -> None:
        template = self.get(workload)["spec"]["template"]
        metadata = {**template["metadata"], "name": name}
        self.kubectl(
            "create",
            "-f",
            "-",
            given={"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]},
        )
        status = {"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}}
        self.kubectl("patch", "pod", name, "--subresource=status", "--type=merge", "-p", json.dumps(status))

    def variables_of(self, workload: str) -> dict[str, str]:
        [container] = self.get(workload)["spec"]["template"]["spec"]["containers"]
        maps = [source["configMapRef"]["name"] for source in container["envFrom"] if "configMapRef" in source]
        return {name: value for one in maps for name, value in self.get("configmap", one)["data"].items()}


@contextmanager
def kubernetes(folder: Path, address: str) -> Iterator[Kubernetes]:
    """With the manifests applied."""
    etcd, peers, port = f"http://127.0.0.1:{unused_port()}", f"http://127.0.0.1:{unused_port()}", unused_port()
    folder.mkdir()
    token, signing = secrets.token_hex(16), folder / "accounts.key"
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", signing, "2048"], check=True, capture_output=True)
    store = {
        "data-dir": folder / "etcd",
        "listen-client-urls": etcd,
        "advertise-client-urls": etcd,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    server = {
        "etcd-servers": etcd,
        "bind-address": address,
        "advertise-address": address,
        "secure-port": port,
        "cert-dir": folder,
        "authorization-mode": "RBAC",
        "token-auth-file": folder / "tokens",
        "allow-privileged": "true",
        "service-cluster-ip-range": "10.96.0.0/24",
        "service-account-issuer": "https://kubernetes.test",
        "service-account-key-file": signing,
        "service-account-signing-key-file": signing,
    }
    with ExitStack() as stack:
        for name, options in [("etcd", store), ("kube-apiserver", server)]:
            command = [program(name), *(f"--{option}={value}" for option, value in options.items())]
            process = stack.enter_context(running(command, folder / f"{name}.log", env={}))
        deadline, log = time.monotonic() + 180, folder / "kube-apiserver.log"
        while "Serving securely" not in log.read_text() or (
            (cluster := Kubernetes(folder, f"https://{address}:{port}", token)).kubectl(
                "get", "--raw=/readyz", check=False
            )
            != "ok"
        ):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.5)
        cluster.kubectl("apply", "--validate=strict", "-k", str(MANIFESTS))
        yield cluster
