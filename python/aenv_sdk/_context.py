"""The files that a build sends to the node."""

import hashlib
import os
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from e2b_dockerfile_utils import PatternMatcher

BLOCK_BYTES = 1 << 20


class Context:
    """A folder, without what `.dockerignore` excludes. Those files never leave this host."""

    def __init__(self, folder: Path, dockerfile: Path) -> None:
        candidates = (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), folder / ".dockerignore")
        rules = next((path.read_text("utf-8-sig") for path in candidates if path.is_file()), "")
        lines = (line.strip() for line in rules.splitlines() if not line.startswith("#"))
        # A rule's leading slash means the context's root.
        patterns = [
            f"!{line[1:].strip().lstrip('/')}" if line[0] == "!" else line.lstrip("/") for line in lines if line
        ]
        self._folder, self._matcher = folder, PatternMatcher(patterns)
        self._names = list(self._walk(""))

    def _walk(self, prefix: str) -> Iterator[str]:
        with os.scandir(self._folder / prefix) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        for entry in entries:
            name, is_folder = prefix + entry.name, entry.is_dir(follow_symlinks=False)
            is_wanted = not self._matcher.matches(name)
            below = (
                list(self._walk(f"{name}/")) if is_folder and (is_wanted or self._matcher.may_match_under(name)) else []
            )
            if below or is_wanted and (is_folder or entry.is_symlink() or entry.is_file()):
                yield from (name, *below)

    def fingerprint(self) -> str:
        """Covers names, modes, links and contents. As in Docker's cache, times do not count."""
        digest = hashlib.sha256()
        for name in self._names:
            mode = (path := self._folder / name).lstat().st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else ""
            if stat.S_ISREG(mode):
                with path.open("rb") as file:
                    content = sha256_of(file)
            digest.update(os.fsencode(f"{name}\0{mode}\0{content}\0"))
        return digest.hexdigest()

    def pack(self, file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name in self._names:
                # Docker's context has no hard links.
                archive.inodes.clear()  # type: ignore[attr-defined]
                archive.add(self._folder / name, name, recursive=False)


def sha256_of(file: IO[bytes]) -> str:
    file.seek(0)
    digest = hashlib.sha256()
    while block := file.read(BLOCK_BYTES):
        digest.update(block)
    return digest.hexdigest()
