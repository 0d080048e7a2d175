"""E2B's sandbox classes, with images, drives, rollback, lineage and a persistent shell."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import e2b
from dateutil.parser import isoparse
from e2b.exceptions import InvalidArgumentException
from e2b.sandbox.main import SandboxBase
from typing_extensions import Self

from . import shell as shells
from ._blocking import blocking
from ._http import call, without_none

# The first create from a large image converts it, which can take far longer than E2B's minute.
CONVERSION_SECONDS = 3600

Registry = Mapping[str, str]
"""A registry's credentials, such as `{"type": "registry", "username": ..., "password": ...}`."""


@dataclass(frozen=True)
class Drive:
    """Another image's files, as a further disk. Without a `mount_path` it is not mounted."""

    image: str
    mount_path: str | None = None
    read_only: bool = True
    size_mb: int | None = None
    registry: Registry | None = None


@dataclass(frozen=True)
class LineageEntry:
    id: str
    kind: Literal["template", "snapshot", "fork", "sandbox"]
    parent_id: str | None
    created_at: datetime | None
    added_bytes: int
    sandbox_id: str | None
    names: tuple[str, ...]
    deleted: bool


def _create_options(
    template: str | None,
    timeout: int | None,
    metadata: Mapping[str, str] | None,
    image: str | None,
    drives: Sequence[Drive],
    options: dict[str, Any],
    **fields: Any,
) -> dict[str, Any]:
    """E2B's SDK has no fields for aenv's extensions, so they travel as metadata."""
    if template and image:
        raise InvalidArgumentException("give either a template or an image, not both")
    fields["drives"] = [
        without_none(
            image=drive.image,
            mountPath=drive.mount_path,
            readOnly=drive.read_only,
            sizeMB=drive.size_mb,
            imageRegistry=drive.registry,
        )
        for drive in drives
    ] or None
    added = {f"aenv.{name}": json.dumps(value, default=dict) for name, value in without_none(**fields).items()}
    return {
        "template": f"docker://{image}" if image else template,
        "timeout": timeout,
        "metadata": {**(metadata or {}), **added},
        "request_timeout": CONVERSION_SECONDS,
        **without_none(**options),
    }


def _restore_request_timeout(sandbox: SandboxBase, options: dict[str, Any]) -> None:
    usual = e2b.ConnectionConfig(request_timeout=options.get("request_timeout"))
    sandbox.connection_config.request_timeout = usual.request_timeout


async def _rollback(sandbox: SandboxBase, snapshot: "str | e2b.SnapshotInfo", timeout: int | None = None) -> None:
    """Returns the sandbox to a snapshot's state, under the same id. A `timeout` in seconds replaces its deadline."""
    body = without_none(snapshotID=snapshot if isinstance(snapshot, str) else snapshot.snapshot_id, timeout=timeout)
    await call(sandbox.connection_config, "POST", f"/sandboxes/{sandbox.sandbox_id}/rollback", json=body)


async def _lineage(sandbox: SandboxBase) -> list[LineageEntry]:
    """Lists the states that the sandbox came from, each after its parent, and then the sandbox itself."""
    entries = await call(sandbox.connection_config, "GET", "/lineage", params={"id": sandbox.sandbox_id})
    return [
        LineageEntry(
            id=entry["id"],
            kind=entry["kind"],
            parent_id=entry.get("parentID"),
            created_at=isoparse(entry["createdAt"]) if entry.get("createdAt") else None,
            added_bytes=entry.get("addedBytes", 0),
            sandbox_id=entry.get("sandboxID"),
            names=tuple(entry.get("names") or ()),
            deleted=bool(entry.get("deleted")),
        )
        for entry in entries
    ]


class Sandbox(e2b.Sandbox):
    """An `e2b.Sandbox`. What `connect` and `fork` return is of this class too."""

    @classmethod
    def create(  # type: ignore[override]
        cls,
        template: str | None = None,
        timeout: int | None = None,
        metadata: Mapping[str, str] | None = None,
        *,
        image: str | None = None,
        registry: Registry | None = None,
        drives: Sequence[Drive] = (),
        cpu_count: int | None = None,
        memory_mb: int | None = None,
        disk_mb: int | None = None,
        entrypoint: bool | None = None,
        rerun_entrypoint: bool | None = None,
        **options: Any,
    ) -> Self:
        """Starts a sandbox from a template, a snapshot or an `image`. The other options are E2B's."""
        sizes = {"cpuCount": cpu_count, "memoryMB": memory_mb, "diskSizeMB": disk_mb}
        fields = {"imageRegistry": registry, "entrypoint": entrypoint, "rerunEntrypoint": rerun_entrypoint, **sizes}
        sandbox: Self = super().create(**_create_options(template, timeout, metadata, image, drives, options, **fields))
        _restore_request_timeout(sandbox, options)
        return sandbox

    rollback = blocking(_rollback)
    lineage = blocking(_lineage)
    shell = blocking(shells.open_blocking)


class AsyncSandbox(e2b.AsyncSandbox):
    """An `e2b.AsyncSandbox`. What `connect` and `fork` return is of this class too."""

    @classmethod
    async def create(  # type: ignore[override]
        cls,
        template: str | None = None,
        timeout: int | None = None,
        metadata: Mapping[str, str] | None = None,
        *,
        image: str | None = None,
        registry: Registry | None = None,
        drives: Sequence[Drive] = (),
        cpu_count: int | None = None,
        memory_mb: int | None = None,
        disk_mb: int | None = None,
        entrypoint: bool | None = None,
        rerun_entrypoint: bool | None = None,
        **options: Any,
    ) -> Self:
        """Starts a sandbox from a template, a snapshot or an `image`. The other options are E2B's."""
        sizes = {"cpuCount": cpu_count, "memoryMB": memory_mb, "diskSizeMB": disk_mb}
        fields = {"imageRegistry": registry, "entrypoint": entrypoint, "rerunEntrypoint": rerun_entrypoint, **sizes}
        sandbox: Self = await super().create(
            **_create_options(template, timeout, metadata, image, drives, options, **fields)
        )
        _restore_request_timeout(sandbox, options)
        return sandbox

    rollback = _rollback
    lineage = _lineage
    shell = shells.open_async
