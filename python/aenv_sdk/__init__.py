"""E2B's sandboxes with aenv's own calls. The errors are E2B's, from `e2b.exceptions`."""

from .builds import Dockerfile, async_build, build
from .sandbox import AsyncSandbox, Drive, LineageEntry, Registry, Sandbox
from .shell import AsyncShell, Shell, StepResult

__all__ = [
    "AsyncSandbox",
    "AsyncShell",
    "Dockerfile",
    "Drive",
    "LineageEntry",
    "Registry",
    "Sandbox",
    "Shell",
    "StepResult",
    "async_build",
    "build",
]
