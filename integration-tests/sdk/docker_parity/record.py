"""Records what Docker does with the scripts. Docker runs in a sandbox, on the node that `record-docker.sh` starts."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import images
from building import CREATE_SECONDS, lines
from servers import Registry
from states import Tracker

from docker_parity import GROUPS, RECORDED, in_container, observe, recorded

# The test node opens the tests' registry to its guests under this name.
IMAGE = "registry.internal:5000/base"


def main(groups: list[str]) -> None:
    results = recorded()["results"] if groups else {}
    with tempfile.TemporaryDirectory() as folder, Registry(Path(folder), 5000) as registry, Tracker() as tracker:
        source, target = f"oci:{images.CACHE}/images/base", f"docker://{registry.reference('base:latest')}"
        subprocess.run(["skopeo", "copy", "--quiet", "--dest-tls-verify=false", source, target], check=True)
        settings = images.file("etc/docker/daemon.json", json.dumps({"insecure-registries": [IMAGE.split("/")[0]]}))
        image = registry.push(images.Image((images.systemd_layer(), images.layer(settings))))
        engine = tracker.create(f"docker://{image}", memory_mb=2048, timeout=7200, request_timeout=CREATE_SECONDS)
        # As on a host whose memory is far larger than any container's.
        engine.commands.run(f"sysctl -q vm.overcommit_memory=1 && docker pull -q {IMAGE}", timeout=0)
        [version] = lines(engine, "docker version -f '{{.Server.Version}}'")
        for group in groups or GROUPS:
            print(f"Recording {len(GROUPS[group])} scripts: {group}", flush=True)
            lines(engine, f"docker run -d --name {group} -h sandbox {IMAGE} sleep infinity")
            results[group] = observe(group, in_container(engine, group))
            lines(engine, f"docker rm -f {group}")
    RECORDED.write_text(json.dumps({"docker": version, "results": results}, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
