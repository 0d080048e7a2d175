"""The large image, which large-image.sh has made."""

import json
import subprocess
import tarfile
from dataclasses import asdict, dataclass
from pathlib import Path

from images import CACHE, OCI, Image, Layer
from s3 import S3Node

from cold_starts.testbed import Cost, Testbed, mib, show

TEMPLATE = "large"


@dataclass
class Large:
    image: Image
    file_bytes: int
    conversion: Cost


def convert(testbed: Testbed, node: S3Node, store_folder: Path) -> Large:
    """Makes its template, which finds the layer converted in a store that was kept."""
    folder = CACHE / "large-image"
    diff_id = (folder / "diff-id").read_text().strip()
    image = Image((Layer(f"{OCI}.layer.v1.tar+zstd", (folder / "layer.tar.zst").read_bytes(), f"sha256:{diff_id}"),))
    with (
        subprocess.Popen(["zstd", "-dqc", folder / "layer.tar.zst"], stdout=subprocess.PIPE) as unpacking,
        tarfile.open(fileobj=unpacking.stdout, mode="r|", bufsize=1 << 16) as archive,
    ):
        sizes = [member.size for member in archive if member.isfile()]
    if sum(sizes) < 2 << 30:
        raise SystemExit(f"the large image has only {mib(sum(sizes))}; add packages to large-image.sh")
    packed = len(image.layers[0].data)
    show("The image", f"{len(sizes):,} files, {mib(sum(sizes))}; {mib(packed)} in the registry")

    reference = testbed.publish(image)
    with testbed.measuring(node.relay) as (cost, _):
        node.build(TEMPLATE, reference)
    noted = store_folder / f"conversion-v1-{diff_id}.json"
    if cost.from_registry >= packed:
        noted.write_text(json.dumps(asdict(cost)))
        show("Converting and storing it", cost)
    else:
        show("Making its template from the kept store", cost)
        if not noted.exists():
            raise SystemExit(f"an earlier run was cut short; delete {store_folder}")
        cost = Cost(**json.loads(noted.read_text()))
        show("Converting and storing it, IN AN EARLIER RUN", cost)
    return Large(image, sum(sizes), cost)
