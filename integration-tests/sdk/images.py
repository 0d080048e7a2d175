"""Small OCI images, made in memory. `servers.Registry.push` publishes them.

A node converts a layer once, whatever image names it. To see a download, give the layer a `unique()` file.
"""

import functools
import gzip
import hashlib
import io
import json
import os
import subprocess
import tarfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("AENV_CACHE", "/var/cache/aenv"))
# Debian's static build, which the guests' initramfs is made from.
BUSYBOX = CACHE / "kernel/root/.aenv/busybox"
OCI = "application/vnd.oci.image"
MANIFEST, INDEX, CONFIG = f"{OCI}.manifest.v1+json", f"{OCI}.index.v1+json", f"{OCI}.config.v1+json"

Entry = tuple[tarfile.TarInfo, bytes]


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@dataclass(frozen=True)
class Blob:
    media_type: str
    data: bytes = field(repr=False)

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.data)

    @property
    def descriptor(self) -> dict[str, Any]:
        return {"mediaType": self.media_type, "digest": self.digest, "size": len(self.data)}


@dataclass(frozen=True)
class Layer(Blob):
    diff_id: str


def document(media_type: str, **content: Any) -> Blob:
    return Blob(media_type, json.dumps(content).encode())


def entry(path: str, kind: bytes, mode: int, data: bytes = b"", **attributes: Any) -> Entry:
    """`attributes` are those of a TarInfo, such as uid, gid and mtime, or `xattrs`, a dict of text."""
    info = tarfile.TarInfo(path)
    info.type, info.mode, info.size, info.mtime = kind, mode, len(data), 1_700_000_000
    info.pax_headers = {f"SCHILY.xattr.{name}": value for name, value in attributes.pop("xattrs", {}).items()}
    for name, value in attributes.items():
        setattr(info, name, value)
    return info, data


def file(path: str, data: str | bytes = b"", mode: int = 0o644, **attributes: Any) -> Entry:
    return entry(path, tarfile.REGTYPE, mode, data.encode() if isinstance(data, str) else data, **attributes)


def folder(path: str, mode: int = 0o755, **attributes: Any) -> Entry:
    return entry(path, tarfile.DIRTYPE, mode, **attributes)


def symlink(path: str, target: str) -> Entry:
    return entry(path, tarfile.SYMTYPE, 0o777, linkname=target)


def hard_link(path: str, target: str, mode: int = 0o644, **attributes: Any) -> Entry:
    return entry(path, tarfile.LNKTYPE, mode, linkname=target, **attributes)


def unique(path: str = "unique") -> Entry:
    return file(path, uuid.uuid4().hex)


def tar(*entries: Entry) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def zstd(data: bytes) -> bytes:
    return subprocess.run(["zstd", "-q"], input=data, capture_output=True, check=True).stdout


def layer(*entries: Entry, compression: str | None = "gzip") -> Layer:
    plain = tar(*entries)
    if compression is None:
        return Layer(f"{OCI}.layer.v1.tar", plain, digest_of(plain))
    packed = zstd(plain) if compression == "zstd" else gzip.compress(plain, compresslevel=1, mtime=0)
    return Layer(f"{OCI}.layer.v1.tar+{compression}", packed, digest_of(plain))


@dataclass(frozen=True)
class Image:
    layers: tuple[Layer, ...] = ()
    # With the keys of an image's `config`: Env, User, WorkingDir and Labels.
    settings: dict[str, Any] = field(default_factory=dict)
    architecture: str = "amd64"

    def plus(self, *layers: Layer, **settings: Any) -> "Image":
        return replace(self, layers=self.layers + layers, settings={**self.settings, **settings})

    @property
    def config(self) -> Blob:
        rootfs = {"type": "layers", "diff_ids": [layer.diff_id for layer in self.layers]}
        return document(CONFIG, architecture=self.architecture, os="linux", config=self.settings, rootfs=rootfs)

    @property
    def manifest(self) -> Blob:
        layers = [layer.descriptor for layer in self.layers]
        return document(MANIFEST, schemaVersion=2, mediaType=MANIFEST, config=self.config.descriptor, layers=layers)

    def _layout(self, name: str) -> Iterator[tuple[str, bytes]]:
        named = {**self.manifest.descriptor, "annotations": {"org.opencontainers.image.ref.name": name}}
        yield "oci-layout", b'{"imageLayoutVersion": "1.0.0"}'
        yield "index.json", document(INDEX, schemaVersion=2, manifests=[named]).data
        for blob in (self.manifest, self.config, *self.layers):
            yield f"blobs/{blob.digest.replace(':', '/')}", blob.data

    def archive(self, name: str = "latest") -> bytes:
        """As an OCI archive, which `skopeo copy oci-archive:A docker-archive:B` turns into Docker's kind."""
        return tar(*(file(path, data) for path, data in self._layout(name)))

    def write_layout(self, root: Path, name: str = "latest") -> None:
        (root / "blobs/sha256").mkdir(parents=True)
        for path, data in self._layout(name):
            (root / path).write_bytes(data)


def index(*images: Image) -> Blob:
    manifests = [
        {**image.manifest.descriptor, "platform": {"os": "linux", "architecture": image.architecture}}
        for image in images
    ]
    return document(INDEX, schemaVersion=2, mediaType=INDEX, manifests=manifests)


def scratch(*entries: Entry, **settings: Any) -> Image:
    """An image of these files and nothing else."""
    return Image((layer(*entries),), settings)


@functools.cache
def busybox() -> Image:
    """One layer with busybox and no bash. Its accounts are root and app (1000, also in the group `extra`, 2000)."""
    applets = subprocess.run([BUSYBOX, "--list"], capture_output=True, check=True, text=True).stdout.split()
    return scratch(
        *(folder(path) for path in ("bin", "etc", "home")),
        folder("root", 0o700),
        folder("tmp", 0o1777),
        folder("home/app", uid=1000, gid=1000),
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"),
        file("etc/group", "root:x:0:\napp:x:1000:\nextra:x:2000:app\n"),
        file("bin/busybox", BUSYBOX.read_bytes(), 0o755),
        *(symlink(f"bin/{applet}", "busybox") for applet in applets if applet != "busybox"),
    )


@functools.cache
def debian() -> Image:
    """The first layer of the node's `base` template, which the node has converted already."""
    root = CACHE / "images/base"

    def read(descriptor: dict[str, Any]) -> bytes:
        return (root / "blobs" / descriptor["digest"].replace(":", "/")).read_bytes()

    manifest = json.loads(read(json.loads((root / "index.json").read_bytes())["manifests"][0]))
    config = json.loads(read(manifest["config"]))
    first = manifest["layers"][0]
    return Image((Layer(first["mediaType"], read(first), config["rootfs"]["diff_ids"][0]),), config["config"])


def systemd_layer() -> Layer:
    """A Debian with systemd and Docker."""
    made = CACHE / "systemd-image"
    assert made.exists(), "run integration-tests/systemd-image.sh first"
    diff_id = f"sha256:{(made / 'diff-id').read_text().strip()}"
    return Layer(f"{OCI}.layer.v1.tar+zstd", (made / "layer.tar.zst").read_bytes(), diff_id)
