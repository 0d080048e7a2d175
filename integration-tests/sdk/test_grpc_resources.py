"""The gRPC calls about templates, volumes, secrets and nodes, and about the settings and history of a sandbox."""

import hashlib
import io
import random
import tarfile
import uuid
from collections.abc import Iterator
from typing import Any

import pytest
from building import Builder
from e2b import Sandbox
from raw import request
from servers import Registry
from states import TIMEOUT, Tracker, call, detail
from teams import Team, admitted
from test_grpc import MIB, Failed, joined, needs_grpcurl, rpc, stream  # noqa: F401
from waiting import wait_until

pytestmark = pytest.mark.machine_only
TEMPLATES, VOLUMES, SECRETS, NODES = (f"aenv.v1.{name}/" for name in ("Templates", "Volumes", "Secrets", "Nodes"))


def output(sandbox_id: str, shell: str) -> str:
    events = stream("Run", {"sandbox_id": sandbox_id, "argv": ["/bin/sh", "-c", shell]})
    assert events[-1] == {"exit": {"code": 0}}, joined(events, "stderr")
    return joined(events, "stdout").decode()


@pytest.fixture
def new_volume() -> Iterator[dict[str, str]]:
    volume = rpc(VOLUMES + "Create", name=uuid.uuid4().hex)
    yield volume
    rpc(VOLUMES + "Delete", volume_id=volume["volumeId"])
    assert request("GET", f"/volumes/{volume['volumeId']}").status == 404


@pytest.fixture
def secret() -> Iterator[dict[str, Any]]:
    secret = rpc(SECRETS + "Create", name=uuid.uuid4().hex, value="first", metadata={"a": "b"})
    yield secret
    rpc(SECRETS + "Delete", secret=secret["name"])
    assert request("GET", f"/secrets/{secret['secretId']}").status == 404


def test_a_secret_is_updated_and_never_shown(secret: dict[str, Any]) -> None:
    assert rpc(SECRETS + "Get", secret=secret["secretId"]) == secret
    assert secret in rpc(SECRETS + "List")["secrets"]
    assert secret["placeholder"] and "first" not in str(secret)
    updated = rpc(SECRETS + "Update", secret=secret["name"], value="second")
    assert (updated["version"], updated["metadata"]) == ("2", {"a": "b"})
    assert "metadata" not in rpc(SECRETS + "Update", secret=secret["name"], value="third", metadata={})


def test_the_content_of_a_volume(new_volume: dict[str, str]) -> None:
    it = {"volume_id": new_volume["volumeId"]}
    assert rpc(VOLUMES + "Get", **it) == new_volume
    assert {"volumeId": it["volume_id"], "name": new_volume["name"]} in rpc(VOLUMES + "List")["volumes"]
    made = rpc(VOLUMES + "MakeDirectory", **it, path="/a/b", force=True, ownership={"mode": 0o700})
    assert (made["kind"], made["mode"]) == ("KIND_DIRECTORY", 0o700)

    content, file = random.randbytes(5 * MIB + 1), {**it, "path": "/a/b/c &?#%41+é"}
    chunks = [{"data": content[start : start + MIB]} for start in range(0, len(content), MIB)]
    (written,) = stream(VOLUMES + "Upload", {"file": file}, *chunks)
    assert (written["path"], written["size"]) == (file["path"], str(len(content)))
    assert joined(stream(VOLUMES + "Download", file), "data") == content
    rpc(VOLUMES + "SetOwnership", **file, ownership={"uid": 7})
    found = rpc(VOLUMES + "Stat", **file)
    assert (found["kind"], found["uid"], found["gid"]) == ("KIND_FILE", 7, 1000)
    listed = stream(VOLUMES + "ListDirectory", {**it, "path": "/", "depth": 3})
    assert sorted(entry["path"] for entry in listed) == ["/a", "/a/b", file["path"]]

    other = {**it, "path": "/other"}
    for method, messages, failure in (
        ("Upload", [{"file": file}], "FailedPrecondition: .*force"),
        ("Upload", [{"file": other, "data": b"half"}, {"file": other}], "InvalidArgument: only the first"),
        ("Stat", [other], "NotFound: /other"),
    ):
        with pytest.raises(Failed, match=f"^{failure}"):
            stream(VOLUMES + method, *messages)

    team = Team()
    with admitted(team):
        for method, message in (("Stat", file), ("Download", file), ("Remove", file), ("Upload", {"file": other})):
            with pytest.raises(Failed, match="^NotFound: .*volume"):
                stream(VOLUMES + method, message, key=team.key)
        with pytest.raises(Failed, match="^PermissionDenied"):
            stream(NODES + "Fsck", {}, key=team.key)
    rpc(VOLUMES + "Remove", **it, path="/a")
    assert stream(VOLUMES + "ListDirectory", {**it, "path": "/"}) == []


def test_a_sandbox_with_settings_and_sessions(
    new_volume: dict[str, str], secret: dict[str, Any], tracker: Tracker
) -> None:
    stream(VOLUMES + "Upload", {"file": {"volume_id": new_volume["volumeId"], "path": "/note"}, "data": b"shared"})
    rules = [{"domain": "example.com", "headers": {"Authorization": secret["placeholder"]}}]
    mounts = [{"name": new_volume["name"], "path": "/data", "readOnly": True}]
    ingress = {"allowPublicTraffic": False, "exposeLocalhostPorts": True, "httpsPorts": [8443]}
    made = rpc(
        "Create",
        template="base",
        metadata=tracker.metadata,
        timeout_seconds=TIMEOUT,
        allow_internet_access=False,
        header_rules=rules,
        ingress=ingress,
        volume_mounts=mounts,
        paused_retention_seconds=86_400,
    )
    it = {"sandbox_id": made["sandboxId"]}
    assert made["egress"] == {"allowInternetAccess": False, "headerRules": rules}
    assert (made["ingress"], made["volumeMounts"], made["pausedRetentionSeconds"]) == (ingress, mounts, "86400")
    assert made["trafficAccessToken"] == call("GET", f"/sandboxes/{made['sandboxId']}", 200)["trafficAccessToken"]
    assert output(made["sandboxId"], "cat /data/note") == "shared"

    policy = {"allowInternetAccess": True, "allowOut": ["example.com"], "denyOut": ["0.0.0.0/0"]}
    rpc("SetEgressPolicy", **it, policy=policy)
    rpc("SetPausedRetention", **it)
    rpc("ExtendTimeout", **it, timeout_seconds=1)
    rpc("Reclaim", **it)
    changed = rpc("Get", **it)
    assert (changed["egress"], changed["ingress"], changed["endAt"]) == (policy, ingress, made["endAt"])
    assert "pausedRetentionSeconds" not in changed

    rpc("Pause", **it, wait_for="DURABILITY_DISK", require_healthy_guest=True)
    assert rpc("Get", **it)["pause"]["durability"] in ("DURABILITY_DISK", "DURABILITY_STORE")
    connected = rpc("Connect", **it, session=True, timeout_seconds=TIMEOUT)
    assert (connected["resumed"], connected["sandbox"]["state"]) == (True, "STATE_RUNNING")
    rpc("RenewSession", **it, session_id=connected["sessionId"], timeout_seconds=TIMEOUT)
    rpc("CloseSession", **it, session_id=connected["sessionId"])
    assert rpc("Get", **it)["state"] == "STATE_PAUSED"


def test_metrics_logs_and_lineage(sbx: Sandbox) -> None:
    it = {"sandbox_id": sbx.sandbox_id}
    sample = rpc("GetMetrics", **it)["samples"][-1]
    assert 0 < int(sample["memoryUsedBytes"]) < int(sample["memoryTotalBytes"])
    assert rpc("GetMetrics", **it, end="2001-01-01T00:00:00Z") == {}
    assert list(rpc("GetLatestMetrics", sandbox_ids=[sbx.sandbox_id, "none"])["samples"]) == [sbx.sandbox_id]

    snapshot = rpc("CreateSnapshot", **it)
    snapshot_id = snapshot["snapshotId"]
    assert rpc("GetSnapshot", snapshot_id=snapshot_id)["createdAt"] == snapshot["createdAt"]
    lineage = [(entry["id"], entry["kind"]) for entry in stream("GetLineage", {"id": sbx.sandbox_id})]
    assert lineage == [("base", "KIND_TEMPLATE"), (snapshot_id, "KIND_SNAPSHOT"), (sbx.sandbox_id, "KIND_SANDBOX")]
    rpc("DeleteSnapshot", snapshot_id=snapshot_id)

    over_http = [entry["message"] for entry in call("GET", f"/v2/sandboxes/{sbx.sandbox_id}/logs", 200)["logs"]]
    assert [entry["message"] for entry in rpc("GetLogs", **it)["entries"]] == over_http != []
    assert [entry["message"] for entry in rpc("GetLogs", **it, newest_first=True, limit=1)["entries"]] == over_http[-1:]
    assert rpc("GetLogs", **it, min_level="LOG_LEVEL_ERROR") == {}
    assert rpc("ListFailed", metadata={"owner": uuid.uuid4().hex}) == {}


def test_the_node_is_described_checked_and_collected(sbx: Sandbox) -> None:
    node, over_http = rpc(NODES + "Get"), call("GET", "/node", 200)
    assert (node["vmm"], node["store"]["location"]) == (over_http["vmm"], over_http["store"]["location"])
    assert {"name": "base", "status": "BUILD_STATUS_READY"} in node["templates"]
    assert sbx.sandbox_id in [one["sandboxId"] for one in rpc(NODES + "GetLoad")["running"]]
    assert rpc("GetSize", template="base") == {"cpuCount": detail(sbx)["cpuCount"], "memoryMb": detail(sbx)["memoryMB"]}
    checked = rpc(NODES + "Fsck")
    assert int(checked.get("localBlobs", 0)) + int(checked.get("storeBlobs", 0)) > 0 and "problems" not in checked
    assert rpc(NODES + "CollectGarbage", dry_run=True)["dryRun"]
    assert rpc(NODES + "Reopen") == rpc(NODES + "CheckReady") == {}
    with pytest.raises(Failed, match="^Unimplemented: .*gateway"):
        rpc("Recover", sandbox_id=sbx.sandbox_id)
    # A call is counted under the route of its operation.
    assert b'route="POST /node/size",status="200"' in request("GET", "/metrics").body


def ended(build: dict[str, str]) -> dict[str, Any]:
    wait_until(lambda: rpc(TEMPLATES + "GetBuild", **build)["status"] in ("BUILD_STATUS_READY", "BUILD_STATUS_FAILED"))
    return rpc(TEMPLATES + "GetBuild", **build)


def test_a_template_is_built_tagged_pushed_and_used(
    builder: Builder, tracker: Tracker, registry: Registry, busybox_image: str
) -> None:
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        member = tarfile.TarInfo("note")
        member.size = len(text := uuid.uuid4().hex)
        tar.addfile(member, io.BytesIO(text.encode()))
    name, packed = builder.name(), archive.getvalue()
    made = rpc(TEMPLATES + "CreateBuild", name=name, memory_mb=256)
    build = {"template": name, "build_id": made["buildId"]}
    files = {"template": name, "hash": hashlib.sha256(packed).hexdigest()}
    assert rpc(TEMPLATES + "CheckFiles", **files) == {}
    stream(TEMPLATES + "UploadFiles", {"files": files, "data": packed[:100]}, {"data": packed[100:]})
    assert rpc(TEMPLATES + "CheckFiles", **files) == {"present": True}
    steps = [
        {"user": "root"},
        {"workdir": "/made"},
        {"env": {"variables": [{"name": "A", "value": "b"}]}},
        {"copy": {"hash": files["hash"], "source": "note", "destination": "/made/", "mode": 0o640}},
        {"run": {"command": "echo $A >ran"}},
    ]
    rpc(TEMPLATES + "StartBuild", **build, from_image=busybox_image, steps=steps)
    outcome = ended(build)
    assert outcome["status"] == "BUILD_STATUS_READY", outcome
    assert any("echo $A" in entry["message"] and entry["step"] == "5" for entry in outcome["logEntries"])

    assert rpc(TEMPLATES + "Resolve", template=name) == {"templateId": made["templateId"]}
    assigned = rpc(TEMPLATES + "AssignTags", target=name, tags=["v1", "v2"])
    assert assigned == {"buildId": made["buildId"], "tags": ["v1", "v2"]}
    rpc(TEMPLATES + "RemoveTags", template=name, tags=["v2"])
    assert [tag["name"] for tag in rpc(TEMPLATES + "ListTags", template=name)["tags"]] == ["default", "v1"]
    described = rpc(TEMPLATES + "Get", template=name)
    assert described["template"]["memoryMb"] == 256 and described["template"] in rpc(TEMPLATES + "List")["templates"]
    ready = rpc(TEMPLATES + "ListBuilds", template=name, statuses=["BUILD_STATUS_READY"], tags=["v1"])
    assert ready["builds"] == described["builds"] == [described["defaultBuild"]]
    assert rpc(TEMPLATES + "ListBuilds", template=name, statuses=["BUILD_STATUS_FAILED"]) == {}
    assert rpc(TEMPLATES + "Push", template=name, image=f"{registry.address}/{name}:1")["digest"].startswith("sha256:")

    parts = {"template": f"{name}:v1", "drives": [{"image": busybox_image, "mount_path": "/drive"}]}
    assert int(rpc(TEMPLATES + "Warm", **parts)["bytes"]) > 0
    sandbox_id = rpc("Create", **parts, metadata=tracker.metadata)["sandboxId"]
    shown = output(sandbox_id, "cat ran note; stat -c ' %a' note; ls /drive/bin/busybox; ! touch /drive/new")
    assert shown == f"b\n{text} 640\n/drive/bin/busybox\n"
    rpc("Kill", sandbox_id=sandbox_id)
    rpc(TEMPLATES + "Delete", template=f"{name}:v1")
    assert [tag["name"] for tag in rpc(TEMPLATES + "ListTags", template=name)["tags"]] == ["default"]


@pytest.mark.parametrize(
    ("method", "message", "failure"),
    [
        ("Create", {"template": "base", "dns_servers": ["::1"]}, "InvalidArgument: dns_servers"),
        ("Create", {"template": "base", "ingress": {"https_ports": [65_536]}}, "InvalidArgument: https_ports"),
        ("Create", {"image": "x", "image_registry": {"username": "a", "aws": {}}}, "InvalidArgument: image_registry"),
        (
            "Create",
            {"template": "base", "env": {f"V{n}": "x" * 100_000 for n in range(11)}},
            "InvalidArgument: .*1 MiB",
        ),
        ("SetEgressPolicy", {"sandbox_id": "x"}, "InvalidArgument: policy is missing"),
        ("GetLogs", {"sandbox_id": "x", "min_level": 9}, "InvalidArgument: min_level"),
        (TEMPLATES + "StartBuild", {"template": "x", "build_id": "x", "steps": [{}]}, "InvalidArgument: .*action"),
        (TEMPLATES + "UploadFiles", {"data": b"early"}, "InvalidArgument: the first message"),
        (NODES + "Drain", {"wait_for": "DURABILITY_CAPTURED"}, "InvalidArgument: wait_for"),
        (NODES + "Drain", {"node": "another"}, "InvalidArgument: .*node"),
    ],
)
def test_bad_requests(method: str, message: dict[str, Any], failure: str) -> None:
    with pytest.raises(Failed, match=f"^{failure}"):
        stream(method, message)
