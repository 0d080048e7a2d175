"""Starts ipykernel, changed where the stock one would lose output or repeat itself across restores of a snapshot.

The agent runs this file with the path of a connection file. It must work on the image's own Python, from 3.8 on.
"""

# ipykernel is only partly annotated, and may be absent where this is checked.
# mypy: allow-untyped-calls, allow-subclassing-any

from __future__ import annotations

import asyncio
import codecs
import contextlib
import faulthandler
import functools
import json
import logging
import os
import random
import select
import signal
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import zmq
from aenv_displays import add_formats, display_saved_images, without_nan
from ipykernel.iostream import OutStream
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from jupyter_client.jsonutil import json_default
from tornado.ioloop import IOLoop

READY_LINE = b"\naenv kernel ready\n"
PIPE_BYTES = 65536


class Stream(OutStream):
    """`sys.stdout` or `sys.stderr`, merged in order with what is written to the descriptor beneath it.

    ipykernel reads that descriptor, and forked children's output, on threads that nothing waits for. So the last
    words of a subprocess can arrive after their cell has ended. Here each write and flush empties the pipe first.
    """

    def __init__(self, app: IPKernelApp, name: str, descriptor: int) -> None:
        super().__init__(app.session, app.iopub_thread, name, watchfd=False)
        # The write end stays open too, so the pipe never reads as closed whatever a cell does to `descriptor`.
        self._reader, writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.dup2(writer, descriptor)
        self._descriptor = descriptor
        self._owner = os.getpid()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._order = threading.RLock()
        # `print` writes its text and its newline apart, and a timer could publish between the two.
        self._line: list[str] = []
        self._after_fork = os.fdopen(writer, "w", buffering=1, encoding="utf-8", errors="replace")
        threading.Thread(target=self._follow, name=f"aenv-{name}", daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def write(self, string: str) -> int:
        if not isinstance(string, str):
            raise TypeError(f"write() argument must be str, not {type(string).__name__}")
        if os.getpid() != self._owner:
            return self._after_fork.write(string)
        with self._order:
            self._empty_pipe()
            self._line.append(string)
            if "\n" in string or "\r" in string:
                self._release_line()
        return len(string)

    def flush(self) -> None:
        if os.getpid() != self._owner:
            self._after_fork.flush()
            return
        with self._order:
            self._empty_pipe()
            self._release_line()
        super().flush()

    def close(self) -> None:
        """Stays open: later cells print here too."""

    def _empty_pipe(self) -> None:
        # Every write comes here, and asking costs much less than the exception of a read that finds nothing.
        if not select.select([self._reader], [], [], 0)[0]:
            return
        try:
            data = os.read(self._reader, PIPE_BYTES)
        except BlockingIOError:
            return
        self._line.append(self._decoder.decode(data))
        self._release_line()

    def _release_line(self) -> None:
        line, self._line = self._line, []
        if line:
            super().write("".join(line))

    def _follow(self) -> None:
        readable = select.poll()
        readable.register(self._reader, select.POLLIN)
        while readable.poll():
            with self._order:
                self._empty_pipe()


def pack(message: Any) -> bytes:
    """The stock packer raises on a lone surrogate, on a thread where that silently drops the message."""
    try:
        text = json.dumps(message, default=json_default, ensure_ascii=False, allow_nan=False)
    except ValueError:
        text = json.dumps(without_nan(json.dumps(message, default=json_default)), ensure_ascii=False)
    return text.encode("utf-8", "replace")


def set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


class Generator:
    """A module's global random generator. It is ours to reseed until a cell chooses its state."""

    def __init__(self, module: ModuleType, seed_parameter: str, *setters: str) -> None:
        self._seed = module.seed
        self._chosen = False
        self._watch(module, "seed", seed_parameter)
        for name in setters:
            if hasattr(module, name):
                self._watch(module, name, None)

    def _watch(self, module: ModuleType, name: str, seed_parameter: str | None) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._chosen = seed_parameter is None or (args[0] if args else kwargs.get(seed_parameter)) is not None
            return result

        # `pickle` finds a function by these.
        watched.__module__, watched.__qualname__ = module.__name__, name
        setattr(module, name, watched)

    def reseed(self) -> None:
        if not self._chosen:
            self._seed()


class AfterImport:
    """Changes a module as soon as it is imported, since the cell that imports it may also use it."""

    def __init__(self, name: str, change: Callable[[ModuleType], None]) -> None:
        self._name, self._change = name, change

    def install(self) -> None:
        if self._name in sys.modules:
            self._change(sys.modules[self._name])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self._name else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                self._change(module)

            loader.exec_module = execute_and_change
        return spec


def watch_numpy(module: ModuleType) -> None:
    GENERATORS["numpy"] = Generator(module, "seed", "set_state", "set_bit_generator")


def watch_generators() -> None:
    GENERATORS["random"] = Generator(random, "a", "setstate")
    AfterImport("numpy.random", watch_numpy).install()


def reseed_others() -> None:
    """The generators of the standard library that no cell can seed."""
    if "ssl" in sys.modules:
        sys.modules["ssl"].RAND_add(os.urandom(32), 32.0)
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["_name_sequence"] = None


class Surroundings:
    """Variables and random seeds. Every cell's request says what they should be, so they cost no round trip."""

    def __init__(self) -> None:
        self._generation: int | None = None
        self._given: dict[str, str] = {}
        self._shadowed: dict[str, str | None] = {}

    def enter(self, generation: int, environment: dict[str, str], once: dict[str, str]) -> None:
        # An interrupt may have cut the last cell's `leave` short.
        self.leave()
        if generation != self._generation:
            # Only what the host has changed is touched, so a cell's own changes survive a fork.
            for name in {*self._given, *environment}:
                if self._given.get(name) != environment.get(name):
                    set_variable(name, environment.get(name))
            for generator in GENERATORS.values():
                generator.reseed()
            reseed_others()
            self._generation, self._given = generation, environment
        self._shadowed = {name: os.environ.get(name) for name in once}
        os.environ.update(once)

    def leave(self) -> None:
        for name, value in self._shadowed.items():
            set_variable(name, value)
        self._shadowed = {}


def flush_lower_buffers() -> None:
    """Python's original streams and C's would otherwise hold a cell's output until some later cell fills them."""
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed:
            stream.flush()
    if C_LIBRARY is not None:
        C_LIBRARY.fflush(None)


def load_c_library() -> Any:
    try:
        import ctypes

        return ctypes.CDLL(None)
    except (ImportError, OSError):
        return None


def wake_on_signals() -> None:
    """ipykernel interrupts an awaiting cell by queueing a callback, but leaves the loop asleep."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    asyncio.get_running_loop().add_reader(reader, os.read, reader, PIPE_BYTES)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)


C_LIBRARY = load_c_library()
GENERATORS: dict[str, Generator] = {}
SURROUNDINGS = Surroundings()
# Kept apart from `sys.stdout` and `sys.stderr`, which a cell may replace.
STREAMS: list[Stream] = []


class Kernel(IPythonKernel):
    async def do_execute(self, *args: Any, **kwargs: Any) -> Any:
        try:
            SURROUNDINGS.enter(**self.get_parent("shell")["metadata"]["aenv"])
            reply = await super().do_execute(*args, **kwargs)
        finally:
            SURROUNDINGS.leave()
            flush_lower_buffers()
            for stream in STREAMS:
                stream.flush()
                # ipykernel flushes whatever the cell left here, and never reports the cell's end if that raises.
                current = getattr(sys, stream.name, None)
                if not hasattr(current, "flush") or getattr(current, "closed", False):
                    setattr(sys, stream.name, stream)
        # The reply proper goes by another socket, in no fixed order with the output. This copy follows the output.
        outcome = {key: reply[key] for key in ("status", "ename", "evalue") if key in reply}
        self.send_response(self.iopub_socket, "aenv_outcome", outcome)
        return reply


class App(IPKernelApp):
    def init_iopub(self, context: Any) -> None:
        # By default a publisher drops messages once its reader is 1000 behind.
        context.setsockopt(zmq.SNDHWM, 0)
        super().init_iopub(context)

    def log_connection_info(self) -> None:
        """Says nothing, so that a failure's log holds only the failure."""

    def init_io(self) -> None:
        super().init_io()
        STREAMS.extend([Stream(self, "stdout", 1), Stream(self, "stderr", 2)])
        sys.stdout, sys.stderr = STREAMS


def main() -> None:
    del sys.path[0]
    # Descriptors 1 and 2 are about to become the cells' output. The agent keeps listening on these copies.
    ready, log = os.dup(1), os.fdopen(os.dup(2), "w", buffering=1)
    faulthandler.enable(log)

    app = App.instance(kernel_class=Kernel, outstream_class=None)
    app.session.pack = pack
    try:
        options = ["--HistoryManager.enabled=False", "--InteractiveShell.display_page=True"]
        app.initialize(["-f", sys.argv[1], "--InteractiveShell.colors=nocolor", *options])
    except BaseException:
        logging.basicConfig(stream=log, force=True)
        logging.getLogger("aenv").exception("ipykernel did not initialise")
        os._exit(1)
    for handler in app.log.handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(log)

    shell: Any = app.shell
    add_formats(shell.display_formatter)
    # IPython 9 would keep all that any cell has ever printed, which fills the guest's memory and slows each write.
    shell._tee = lambda channel: contextlib.nullcontext()
    AfterImport("PIL.Image", display_saved_images).install()
    # IPython's own `exit` lets the cell run on, then ends the kernel under whichever cell comes next.
    shell.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)
    watch_generators()

    os.write(ready, READY_LINE)
    os.close(ready)
    IOLoop.current().add_callback(wake_on_signals)
    app.start()


if __name__ == "__main__":
    main()
