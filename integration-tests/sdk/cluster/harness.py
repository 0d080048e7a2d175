"""Nodes and gateways, each in a network namespace on one bridge, with the settings that their manifests give them."""

import http.client
import itertools
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import e2b
from nodes import PATIENCE_SECONDS, Node
from relay import Relay
from s3 import Bucket
from waiting import wait_until

from cluster.kubernetes import kubernetes, running

BRIDGE, OWN_ADDRESS = "aenv-test", "10.77.0.1"
DOMAIN = "sbx.test"
LEASE_SECONDS = 16
NODE, GATEWAY = "daemonset/aenv-node", "deployment/aenv-gateway"
SERVER = Path(__file__).parents[3] / "target/release/aenv-server"
_hosts = itertools.count(2)


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True)


class Host:
    def __init__(self, stack: ExitStack, cpu_info: Path | None = None) -> None:
        number = next(_hosts)
        self.address, link = f"10.77.0.{number}", f"aenv-test-{number}"
        holder = ["unshare", "--net", *(["--mount"] if cpu_info else []), "sh", "-c", "echo; read -r _"]
        process = stack.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert process.stdout and process.stdout.readline()
        self.enter: tuple[str, ...] = ("nsenter", f"--net=/proc/{process.pid}/ns/net")
        if cpu_info:
            self.enter += (f"--mount=/proc/{process.pid}/ns/mnt",)
            run(*self.enter, "mount", "--bind", cpu_info, "/proc/cpuinfo")
        run("ip", "link", "add", link, "master", BRIDGE, "up", "type", "veth", "peer", "eth0", "netns", process.pid)
        run(
            *self.enter,
            "sh",
            "-ec",
            f"ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up",
        )

    @contextmanager
    def partitioned(self, *addresses: str) -> Iterator[None]:
        """Cuts this host off from those addresses, or from all if none is given."""
        among = f"ip saddr {{ {', '.join(addresses)} }}" if addresses else ""
        chains = [("input", f"iif eth0 {among}"), ("output", f"oif eth0 {among.replace('saddr', 'daddr')}")]
        rules = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {rule} drop; }}; " for hook, rule in chains
        )
        table = "table inet some" if addresses else "table inet every"
        run(*self.enter, "nft", f"{table} {{ {rules} }}")
        try:
            yield
        finally:
            run(*self.enter, "nft", f"delete {table}")


class Member(Node):
    def __init__(self, name: str, host: Host, relay: Relay, **settings: str) -> None:
        super().__init__(AENV_NODE_NAME=name, **settings)
        self._address = f"{host.address}:8000"
        self.name, self.host, self.relay, self.launcher = name, host, relay, host.enter

    def log(self) -> str:
        return (self.home / "log/aenv-server.log").read_text()

    def running(self) -> set[str]:
        return {sandbox["sandboxID"] for sandbox in self.call("GET", "/sandboxes", 200)}


class Gateway:
    def __init__(self, stack: ExitStack, command: list[str], log: Path, key: str, variables: dict[str, str]) -> None:
        self.host, self.log, self._key = Host(stack), log, key
        self._stack, self._command, self._variables = stack, command, variables
        self.address = f"{self.host.address}:8000"
        self.url = f"http://{self.address}"
        self.sdk = self.sdk_with(key)

    def sdk_with(self, key: str) -> e2b.E2B:
        return e2b.E2B(api_url=self.url, sandbox_url=self.url, api_key=key, request_timeout=PATIENCE_SECONDS, retries=0)

    def start(self) -> None:
        """Starts with an empty state folder."""
        state = tempfile.mkdtemp(dir=self.log.parent)
        run("chown", "nobody", state)
        user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "--pdeathsig=KILL"]
        variables = {**self._variables, "AENV_SERVER_STATE_DIR": state, "PATH": os.environ["PATH"]}
        self.process = self._stack.enter_context(
            running([*self.host.enter, *user, *self._command], self.log, env=variables)
        )

        def is_ready() -> bool:
            assert self.process.poll() is None, self.log.read_text()
            with suppress(ConnectionError):
                return self.request("GET", "/ready")[0] == 204
            return False

        wait_until(is_ready)

    def begin(self, method: str, path: str, body: object = None, **headers: str) -> http.client.HTTPConnection:
        """Sends a request, and leaves its answer to the caller."""
        connection = http.client.HTTPConnection(self.address, timeout=PATIENCE_SECONDS)
        text = None if body is None else json.dumps(body)
        connection.request(method, path, text, {"X-API-Key": self._key, **headers})
        return connection

    def request(self, method: str, path: str, body: object = None, **headers: str) -> tuple[int, Any]:
        with closing(self.begin(method, path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read() or "null")

    def metrics(self) -> str:
        with closing(self.begin("GET", "/metrics")) as connection:
            return connection.getresponse().read().decode()

    def call(self, method: str, path: str, status: int, body: object = None, **headers: str) -> Any:
        got, answer = self.request(method, path, body, **headers)
        assert got == status, f"{method} {path}: {got} {answer}"
        return answer

    def states(self) -> dict[str, str]:
        return {node["name"]: node["state"] for node in self.call("GET", "/nodes", 200)}

    def try_aenv(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        variables = {**os.environ, "E2B_API_URL": self.url, "E2B_API_KEY": self._key}
        command = [SERVER.with_name("aenv"), *arguments]
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)

    def aenv(self, *arguments: str) -> str:
        done = self.try_aenv(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


class Cluster:
    """Runs for the length of a `with`, with no node or gateway at first."""

    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self.bucket, self._prefix, self._names = bucket, prefix, (f"node-{number}" for number in itertools.count(1))
        self.nodes: list[Member] = []
        self.gateways: list[Gateway] = []
        self.key = f"e2b_{secrets.token_hex(20)}"

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-cluster.", dir="/var/tmp")))
            self.folder.chmod(0o755)
            run("ip", "link", "add", BRIDGE, "up", "type", "bridge")
            stack.callback(run, "ip", "link", "delete", BRIDGE)
            run("ip", "address", "add", f"{OWN_ADDRESS}/24", "dev", BRIDGE)
            self.kubernetes = stack.enter_context(kubernetes(self.folder / "kubernetes", OWN_ADDRESS))
            (self.folder / "api-key").write_text(self.key)
            (self.folder / "cluster-secret").write_text(secrets.token_hex(32))
            run("cp", SERVER, self.folder)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _variables(self, workload: str) -> dict[str, str]:
        given = self.kubernetes.variables_of(workload)
        mounted = {name: value.replace("/etc/aenv/secrets", str(self.folder)) for name, value in given.items()}
        return {**mounted, "AENV_DOMAIN": DOMAIN, "AENV_LOG_FORMAT": "text", "AENV_CONFIG": "/dev/null"}

    def add_node(self, cpu_info: Path | None = None, **settings: str) -> Member:
        name, host = next(self._names), Host(self._stack, cpu_info)
        relay = self._stack.enter_context(Relay(self.bucket.port, host=OWN_ADDRESS))
        store = {**self.bucket.settings(self._prefix), "AWS_ENDPOINT_URL": f"http://{OWN_ADDRESS}:{relay.port}"}
        common = {"AENV_LEASE_SECONDS": str(LEASE_SECONDS), "AENV_POOL_SIZE": "0", "AENV_MAX_SANDBOXES": "4"}
        common["AENV_INSECURE_REGISTRIES"] = f"{OWN_ADDRESS}:5000"
        node = self._stack.enter_context(
            Member(name, host, relay, **{**self._variables(NODE), **store, **common, **settings})
        )
        self.kubernetes.add_pod(NODE, name, host.address)
        self.nodes.append(node)
        return node

    def end_pod(self, node: Member) -> str:
        """Ends a pod as a kubelet does, even if its hook fails. Returns the hook's error output."""
        self.kubernetes.kubectl("delete", "pod", node.name, "--wait=false")
        [container] = self.kubernetes.get(NODE)["spec"]["template"]["spec"]["containers"]
        variables = {**self._variables(NODE), "PATH": os.environ["PATH"], "HOME": str(node.home)}
        hook = [*node.host.enter, *container["lifecycle"]["preStop"]["exec"]["command"]]
        done = subprocess.run(hook, env=variables, capture_output=True, text=True, check=False)
        node.stop()
        self.nodes.remove(node)
        return done.stderr

    def add_gateway(self, *options: str) -> Gateway:
        pod = self.kubernetes.get(GATEWAY)["spec"]["template"]["spec"]
        name, *arguments = pod["containers"][0]["args"]
        variables = {
            **self._variables(GATEWAY),
            "KUBECONFIG": str(self.kubernetes.config_of(pod["serviceAccountName"])),
        }
        log = self.folder / f"gateway-{len(self.gateways)}.log"
        gateway = Gateway(self._stack, [str(self.folder / name), *arguments, *options], log, self.key, variables)
        self.gateways.append(gateway)
        gateway.start()
        return gateway

    def await_ready(self) -> None:
        wait_until(
            lambda: all(gateway.states() == {node.name: "ready" for node in self.nodes} for gateway in self.gateways)
        )

    def node_of(self, sandbox: e2b.Sandbox) -> Member:
        [node] = [node for node in self.nodes if sandbox.sandbox_id in node.running()]
        return node

    def records(self, folder: str) -> list[str]:
        """The names of the store's records below that folder."""
        return sorted(self.bucket.sizes(f"{self._prefix}/v1/records/{folder}/"))

    def print_logs(self) -> None:
        for node in self.nodes:
            node.print_logs()
        for gateway in self.gateways:
            print(f"==> {gateway.log} <==", *gateway.log.read_text().splitlines()[-30:], sep="\n", file=sys.stderr)
