"""Records what Docker builds. Docker runs in a sandbox, on the node that `record-docker.sh` starts."""

import json
import shlex
import subprocess
import tempfile
from pathlib import Path

import images
from building import CREATE_SECONDS
from servers import Registry
from states import Tracker

from build_parity import CASES, DATA, OPTIONS, RECORDED, REPORT, serving, write_context

# The test node opens the tests' registry to its guests under this name.
IN_GUEST = "registry.internal:5000"


def main() -> None:
    results = {}
    with tempfile.TemporaryDirectory() as folder, Registry(Path(folder), 5000) as registry, Tracker() as tracker:
        base, data = (registry.push(one).replace(registry.address, IN_GUEST) for one in (images.busybox(), DATA))
        settings = images.file("etc/docker/daemon.json", json.dumps({"insecure-registries": [IN_GUEST]}))
        image = registry.push(images.Image((images.systemd_layer(), images.layer(settings))))
        engine = tracker.create(f"docker://{image}", memory_mb=2048, timeout=7200, request_timeout=CREATE_SECONDS)

        def run(command: str) -> str:
            return engine.commands.run(command, timeout=0).stdout

        for case in CASES:
            print(f"Recording the build of {case}", flush=True)
            write_context(context := Path(folder, case), case, base, data)
            subprocess.run(["aenv", "upload", engine.sandbox_id, context, f"/{case}"], check=True)
            with serving(context / "served"):
                run(f"cd /{case} && docker buildx build -t {case} {shlex.join(OPTIONS)} .")
            results[case] = run(f"docker run --rm {case} sh -c {shlex.quote(REPORT)}").splitlines()
        version = run("docker version -f '{{.Server.Version}}'").strip()
    RECORDED.write_text(json.dumps({"docker": version, "results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
