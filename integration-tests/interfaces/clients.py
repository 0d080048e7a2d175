"""The same pieces of work through each interface. Each method returns the seconds that its work took."""

import base64
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aenv_sdk
from aenv_sdk import _transfer
from aenv_sdk._blocking import blocking
from aenv_sdk._process import Process, bash, complete, require_success, run_tool
from e2b_code_interpreter import Sandbox

SDK_FOLDER = Path(__file__).parent.parent / "sdk"
GRPC_CHUNK = 1 << 20


def timed(work: Callable[..., object], *arguments: Any, **options: Any) -> float:
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def program(*words: str | Path, stdin: bytes = b"") -> float:
    return timed(subprocess.run, words, input=stdin, stdout=subprocess.DEVNULL, check=True)


class Python:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox

    def run(self, script: str) -> float:
        return timed(self.sandbox.commands.run, script, timeout=0)

    def cell(self, code: str) -> float:
        return timed(self.sandbox.run_code, code, timeout=0)

    def list(self, folder: str) -> float:
        return timed(self.sandbox.files.list, folder, request_timeout=0)

    def download(self, path: str) -> float:
        return timed(self.sandbox.files.read, path, format="bytes", request_timeout=0)

    def upload(self, file: Path) -> float:
        return timed(self.sandbox.files.write, "uploaded", file.read_bytes(), request_timeout=0)

    def upload_folder(self, folder: Path) -> float:
        files = [{"path": f"folder/{file.name}", "data": file.read_text()} for file in folder.iterdir()]
        return timed(self.sandbox.files.write_files, files, request_timeout=0)


class Shell:
    """A persistent shell of the Python package."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.shell = aenv_sdk.Sandbox.connect(sandbox.sandbox_id).shell()

    def run(self, script: str) -> float:
        return timed(self.shell.run, script, timeout=None, max_output=sys.maxsize)


class Adapters:
    """The calls that the environment for Harbor and the provider for NeMo Gym share."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = blocking(aenv_sdk.AsyncSandbox.connect)(sandbox.sandbox_id)

    async def _run(self, script: str) -> None:
        require_success(await complete(await Process(self.sandbox).start(bash(script))))

    def run(self, script: str) -> float:
        return timed(blocking(self._run), script)

    def upload(self, file: Path) -> float:
        return timed(blocking(_transfer.upload_file), self.sandbox, file, "/home/user/uploaded")

    def upload_folder(self, folder: Path) -> float:
        seconds = timed(blocking(_transfer.upload_folder), self.sandbox, folder, "/home/user/folder")
        blocking(run_tool)(self.sandbox, "chown user /home/user/folder")
        return seconds


class TypeScript:
    def __init__(self, sandbox: Sandbox) -> None:
        self.id = sandbox.sandbox_id

    def __getattr__(self, work: str) -> Callable[[object], float]:
        words = ["node", "--import", "tsx", "timed.ts", self.id, work.replace("_folder", "Folder")]
        return lambda argument: float(subprocess.check_output([*words, str(argument)], cwd=SDK_FOLDER))


class Grpc:
    """Its times include the start of grpcurl, and its JSON."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.id = sandbox.sandbox_id

    def _call(self, method: str, messages: Iterable[dict[str, Any]]) -> float:
        address, key = urlsplit(os.environ["E2B_API_URL"]).netloc, f"x-api-key: {os.environ['E2B_API_KEY']}"
        words = [os.environ["AENV_GRPCURL"], "-plaintext", "-H", key, "-d", "@", address]
        return program(*words, f"aenv.v1.Sandboxes/{method}", stdin="".join(map(json.dumps, messages)).encode())

    def run(self, script: str) -> float:
        return self._call("Run", [{"sandbox_id": self.id, "shell": script}])

    def download(self, path: str) -> float:
        return self._call("Download", [{"sandbox_id": self.id, "path": path}])

    def upload(self, file: Path) -> float:
        data = file.read_bytes()
        chunks = (base64.b64encode(data[start : start + GRPC_CHUNK]) for start in range(0, len(data), GRPC_CHUNK))
        target = {"file": {"sandbox_id": self.id, "path": "uploaded"}}
        return self._call("Upload", [target, *({"data": chunk.decode()} for chunk in chunks)])


class Cli:
    """Its times include the start of the program."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.id = sandbox.sandbox_id

    def run(self, script: str) -> float:
        return program("aenv", "exec", "-n", self.id, "bash", "-c", script)

    def download(self, path: str) -> float:
        return program("aenv", "download", self.id, path, "-")

    def upload(self, file: Path) -> float:
        return program("aenv", "upload", self.id, file, "uploaded")

    def upload_folder(self, folder: Path) -> float:
        return program("aenv", "upload", self.id, f"{folder}/.", "folder")
