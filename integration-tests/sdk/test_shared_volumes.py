"""Sandboxes that use one volume at the same time, also while one is paused, forked or without its server."""

import os
import shlex
import textwrap
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import pytest
from building import lines
from e2b import Sandbox, Volume
from node_host import SERVER, on_node
from states import Tracker, roll_back
from waiting import wait_until

pytestmark = pytest.mark.machine_only

Pair = tuple[Sandbox, Sandbox]

PRELUDE = """
import errno, fcntl, mmap, os, signal, sqlite3, sys, time
def tell(name):
    open(name, "w").close()
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)
def outcome(action, *arguments):
    try:
        action(*arguments)
        return "ok"
    except OSError as error:
        return errno.errorcode[error.errno]
"""


def python(code: str) -> str:
    return f"python3 -S -u -c {shlex.quote(PRELUDE + textwrap.dedent(code))}"


@pytest.fixture(scope="module")
def shared() -> Iterator[Volume]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("E2B_VOLUME_API_URL", os.environ["E2B_API_URL"])
        volume = Volume.create(uuid.uuid4().hex)
        yield volume
        Volume.destroy(volume.volume_id)


@pytest.fixture(scope="module")
def pair(shared: Volume) -> Iterator[Pair]:
    with Tracker() as tracker:
        yield tracker.create(volume_mounts={"/data": shared}), tracker.create(volume_mounts={"/data": shared})


class Folder:
    """An empty folder on the volume, in which commands run."""

    def __init__(self, volume: Volume) -> None:
        self._volume, self._path = volume, f"/{uuid.uuid4().hex}"
        volume.make_dir(self._path)

    def run(self, sandbox: Sandbox, *commands: str) -> list[str]:
        return lines(sandbox, *commands, cwd=f"/data{self._path}")

    def together(self, pair: Pair, first: str, second: str) -> list[list[str]]:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(self.run, pair, (first, second)))

    def start(self, sandbox: Sandbox, command: str) -> None:
        """It lives through pauses. `printed` gives its output."""
        self.run(sandbox, f"rm -f /tmp/printed; ({command} || true; echo end) >/tmp/printed 2>&1 </dev/null &")
        wait_until(lambda: self.has("ready"))

    def has(self, name: str) -> bool:
        return self._volume.exists(f"{self._path}/{name}")

    def read(self, name: str) -> Any:
        return self._volume.read_file(f"{self._path}/{name}")

    def tell(self, name: str) -> None:
        self._volume.write_file(f"{self._path}/{name}", "")


def printed(sandbox: Sandbox) -> list[str]:
    wait_until(lambda: sandbox.files.read("/tmp/printed").endswith("end\n"))
    return sandbox.files.read("/tmp/printed").split()[:-1]


@pytest.fixture
def here(shared: Volume) -> Folder:
    return Folder(shared)


def test_no_append_is_lost(pair: Pair, here: Folder) -> None:
    await_ = "until [ -e {} ]; do sleep 0.1; done".format
    many = "for n in {{1..300}}; do echo {}$n >>many; done".format
    here.together(
        pair,
        f"exec 3>>log; echo a1 >&3; sync log; touch a; {await_('b')}; echo a2 >&3; {many('a')}",
        f"{await_('a')}; echo b1 >>log; touch b; {many('b')}",
    )
    assert here.read("log") == "a1\nb1\na2\n"
    assert sorted(here.read("many").split()) == sorted(f"{who}{n}" for who in "ab" for n in range(1, 301))


def test_the_flags_of_one_write_decide_whether_it_appends(pair: Pair, here: Folder) -> None:
    many = """
        log = os.open("many", os.O_WRONLY | os.O_CREAT)
        tell("{0}"), wait_for("{1}")
        for n in range(150):
            os.pwritev(log, [b"{0}%d\\n" % n], 0, os.RWF_APPEND)
    """
    here.together(pair, python(many.format("a", "b")), python(many.format("b", "a")))
    assert sorted(here.read("many").split()) == sorted(f"{who}{n}" for who in "ab" for n in range(150))

    mixed = """
        RWF_NOAPPEND = 0x20
        file, appender = os.open("mixed", os.O_WRONLY), os.open("mixed", os.O_WRONLY | os.O_APPEND)
        tell("opened"), wait_for("longer")
        for _ in range(40):
            os.write(file, b"x")
        os.pwritev(file, [b"end"], 0, os.RWF_APPEND)
        os.pwritev(appender, [b"first"], 0, RWF_NOAPPEND)
    """
    here.run(pair[0], "printf %40s >mixed")
    here.together(pair, python(mixed), "until [ -e opened ]; do sleep 0.1; done; printf other >>mixed; touch longer")
    assert here.read("mixed") == "first" + "x" * 35 + "otherend"


def test_locks_exclude_other_sandboxes(pair: Pair, here: Folder) -> None:
    count = """
        tell(f"here{os.environ['E2B_SANDBOX_ID']}")
        while sum(name.startswith("here") for name in os.listdir()) < 2:
            time.sleep(0.02)
        for name, lock in (("flock", fcntl.flock), ("lockf", fcntl.lockf)):
            for _ in range(25):
                with open(name, "a+") as file:
                    lock(file, fcntl.LOCK_EX)
                    file.seek(0)
                    value = int(file.read() or 0)
                    file.truncate(0)
                    file.write(str(value + 1))
        for mode in ("delete", "wal"):
            for _ in range(10):
                database = sqlite3.connect(mode, timeout=200, isolation_level=None)
                database.execute("BEGIN IMMEDIATE")
                value, = database.execute("SELECT count(*) FROM numbers").fetchone()
                database.execute("INSERT INTO numbers VALUES (?)", [value])
                database.execute("COMMIT")
                database.close()
    """
    prepare = """
        for mode in ("delete", "wal"):
            sqlite3.connect(mode).executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE numbers (n UNIQUE)")
    """
    check = """
        for mode in ("delete", "wal"):
            sql = "SELECT count(*), max(n), (SELECT * FROM pragma_integrity_check) FROM numbers"
            print(*sqlite3.connect(mode).execute(sql).fetchone())
    """
    here.run(pair[0], python(prepare))
    here.together(pair, python(count), python(count))
    assert [here.read("flock"), here.read("lockf")] == ["50", "50"]
    assert here.run(pair[1], python(check)) == ["20 19 ok"] * 2


def test_mapped_pages_and_open_files_are_shared_safely(pair: Pair, here: Folder) -> None:
    script = """
        me, other = {}
        file = open("mapped", "r+b")
        page, kept = mmap.mmap(file.fileno(), 0), open("doomed")
        page[me] = ord("x") + me
        tell(f"dirty{{me}}"), wait_for(f"dirty{{other}}")
        page.flush()
        if me:
            os.unlink("doomed")
        tell(f"flushed{{me}}"), wait_for(f"flushed{{other}}")
        fcntl.flock(file, fcntl.LOCK_SH)
        print(page[:].decode(), kept.read())
        for n in range(60):
            if me:
                with open("draft", "w") as draft:
                    draft.write("whole")
                os.rename("draft", "replaced")
            else:
                assert open("replaced").read() == "whole"
    """
    here.run(pair[0], "printf ... >mapped; printf kept >doomed; printf whole >replaced")
    assert here.together(pair, python(script.format((0, 1))), python(script.format((1, 0)))) == [["xy. kept"]] * 2
    assert here.read("mapped") == "xy."


def test_no_page_of_a_large_mapping_undoes_anothers_write(pair: Pair, here: Folder) -> None:
    # A third of the guest's memory is more than the agent keeps copies of.
    mapper = """
        file = open("large", "w+b")
        file.truncate(os.sysconf("SC_PHYS_PAGES") // 3 * 4096)
        mapped = mmap.mmap(file.fileno(), 0)
        places = range(0, len(mapped), 4 << 20)
        for at in range(0, len(mapped), 4096):
            mapped[at]
            if at in places:
                mapped[at] = 1
        tell("mapped"), wait_for("written")
        for at in reversed(places):
            mapped[at + 2] = 3
        mapped.flush()
        print(*{os.pread(file.fileno(), 3, at).hex() for at in places})
        os.unlink("large")
    """
    writer = """
        wait_for("mapped")
        file = os.open("large", os.O_WRONLY)
        for at in range(0, os.fstat(file).st_size, 4 << 20):
            os.pwrite(file, bytes([2]), at + 1)
        tell("written")
    """
    assert here.together(pair, python(mapper), python(writer)) == [["010203"], []]


def test_a_volume_behaves_like_a_local_disk(pair: Pair, here: Folder) -> None:
    locks = """
        def interrupt(*_):
            raise OSError(errno.EINTR, "")
        first, second = open("lock", "w"), open("lock", "w")
        fcntl.flock(first, fcntl.LOCK_EX)
        signal.signal(signal.SIGALRM, interrupt), signal.setitimer(signal.ITIMER_REAL, 0.3)
        print(outcome(fcntl.flock, second, fcntl.LOCK_EX), outcome(fcntl.flock, second, fcntl.LOCK_SH | fcntl.LOCK_NB))
        first.close()
        print(outcome(fcntl.flock, second, fcntl.LOCK_EX | fcntl.LOCK_NB))
        fcntl.lockf(second, fcntl.LOCK_EX, 1, 0)
        if not os.fork():
            fcntl.lockf(second, fcntl.LOCK_EX, 1, 1), tell("child")
            os._exit(outcome(fcntl.lockf, second, fcntl.LOCK_EX, 1, 0) != "ok")
        wait_for("child")
        failed = outcome(fcntl.lockf, second, fcntl.LOCK_EX, 1, 1) != "ok"
        second.close()
        print("deadlocks:", failed + os.waitstatus_to_exitcode(os.wait()[1]))
    """
    script = [
        "mkdir -p a/b; echo text >a/b/file; ln a/b/file hard; ln -s a/b/file soft; mkfifo -m 600 pipe; mv a/b c",
        "echo new >other; mv -n other hard 2>/dev/null || true; truncate -s 3 hard; touch -d @-1.5 hard",
        "cp /bin/echo program; chmod 4755 program; ./program runs; echo >>program; stat -c %a program",
        "seq 99999 | dd of=stream bs=999 status=none; cksum stream; mkdir -p d/e; ls d/e; mv d/e d/f; ls d/e 2>&1 || ls d",
        "exec 3<>gone; rm gone; echo unnamed >&3; cat /dev/fd/3",
        "sudo install -m 600 /dev/null secret; cat secret 2>&1 || true; rmdir c 2>&1 || true",
        "sudo install -d -m 2777 -g 7 group; mkdir group/below; touch c/{1..150}; ls -a c | wc -l",
        "stat -c '%n %F %a %h %u:%g' hard soft pipe c group/below; stat -c %.9Y hard; readlink soft; cat hard; echo",
        python(locks),
    ]
    assert here.run(pair[0], *script) == lines(pair[0], 'cd "$(mktemp -d)"', *script)


def test_a_burst_of_writes_arrives_unasked_or_its_failure_is_reported(pair: Pair, here: Folder) -> None:
    script = """
        stream = os.open("stream", os.O_WRONLY | os.O_CREAT)
        tell("ready")
        for _ in range(500):
            os.write(stream, b"x")
        wait_for("/tmp/seen")
        room = os.statvfs(".")
        os.lseek(stream, room.f_bavail * room.f_frsize - 20_000, os.SEEK_SET)
        outcomes = [outcome(os.write, stream, bytes(100)) for _ in range(300)] + [outcome(os.close, stream)]
        print(outcomes[0], "ENOSPC" in outcomes)
        os.unlink("stream")
    """
    here.start(pair[0], python(script))
    wait_until(lambda: here.read("stream") == "x" * 500)
    pair[0].files.write("/tmp/seen", "")
    assert printed(pair[0]) == ["ok", "True"]


@pytest.mark.parametrize("pauses", [6, pytest.param(80, marks=pytest.mark.full)])
def test_no_call_runs_twice(pair: Pair, here: Folder, restart, pauses: int) -> None:
    loop = """
        from concurrent.futures import ThreadPoolExecutor
        def work(name):
            log, count = os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 0
            while count % 20 or not os.path.exists("stop"):
                os.link(name, f"{name}{count}"), os.unlink(f"{name}{count}"), os.write(log, b".")
                count += 1
            return count == os.stat(name).st_size
        lock = open("lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX), tell("ready")
        print(*ThreadPoolExecutor().map(work, "abc"))
    """
    here.start(pair[0], python(loop))
    for index in range(pauses):
        pair[0].pause()
        pair[0].connect(timeout=1800)
        if index % 8 == 0:
            restart(SERVER)
    assert here.run(pair[1], "flock -n lock true || echo held") == ["held"]
    here.tell("stop")
    assert printed(pair[0]) == ["True"] * 3


HOLDER = """
    lock = open("lock", "ab", buffering=0)
    fcntl.flock(lock, fcntl.LOCK_EX), tell("ready"), wait_for("/tmp/go")
    print(outcome(lock.write, b"x"), outcome(tell, "guarded"), os.system("touch by-child 2>/dev/null") == 0)
    print(outcome(fcntl.flock, lock, fcntl.LOCK_UN))
    print(outcome(fcntl.flock, lock, fcntl.LOCK_EX), outcome(lock.write, b"x"))
    os.unlink("/tmp/go")
"""
KEPT = ["ok", "ok", "True", "ok", "ok", "ok"]
LOST = ["EIO", "EIO", "False", "EIO", "ok", "ok"]


def let_go_on(sandbox: Sandbox) -> list[str]:
    sandbox.files.write("/tmp/go", "")
    return printed(sandbox)


@contextmanager
def kept_running(sandbox: Sandbox) -> Iterator[None]:
    """A node that is out of memory may hold a guest in the middle of a call. Only new traffic lets it go on."""
    is_done = threading.Event()

    def send_traffic() -> None:
        while not is_done.wait(0.5):
            with suppress(Exception):
                sandbox.files.exists("/", request_timeout=1)

    with ThreadPoolExecutor() as pool:
        pool.submit(send_traffic)
        try:
            yield
        finally:
            is_done.set()


def test_a_paused_holder_gives_way_and_then_gets_errors(pair: Pair, here: Folder) -> None:
    holder, other = pair
    here.start(holder, python(HOLDER))
    holder.pause()
    here.run(other, "flock lock true")
    here.run(holder.connect(timeout=1800), "printf bystander >>lock")
    assert let_go_on(holder) == LOST
    assert here.read("lock") == "bystanderx" and not here.has("guarded")


def test_a_holder_that_is_stopped_for_memory_gives_way_and_then_gets_errors(
    shared: Volume, pair: Pair, here: Folder, tracker: Tracker, restart
) -> None:
    holder = tracker.create(volume_mounts={"/data": shared})
    here.start(holder, python(HOLDER))
    # It keeps writing memory, as the restarted server's own first call to it can undo the first stop.
    growth = "until [ -e /tmp/go ]; do head -c 180M /dev/zero | tr '\\0' x >/dev/shm/ballast; done"
    here.run(holder, f"({growth}) >/dev/null 2>&1 &")
    try:
        stop = 'pid=$(cat "$AENV_RUN_DIR/$0.pid"); kill "$pid"; while [ -e "/proc/$pid/exe" ]; do sleep 0.05; done'
        on_node("sh", "-c", f"{stop}; AENV_RESERVE_MB=100000000 node.sh start", SERVER)
        with kept_running(pair[1]):
            wait_until(lambda: here.run(pair[1], "flock -n lock echo taken || true") == ["taken"])
        with kept_running(holder):
            assert let_go_on(holder) == LOST
    finally:
        restart(SERVER)


def test_a_lock_stays_with_the_parent_and_ends_with_a_rollback_or_a_kill(
    shared: Volume, here: Folder, tracker: Tracker
) -> None:
    parent = tracker.create(volume_mounts={"/data": shared})
    here.start(parent, python(HOLDER))
    snapshot, (child,) = parent.create_snapshot().snapshot_id, tracker.fork(parent)
    assert [let_go_on(parent), let_go_on(child)] == [KEPT, LOST]

    def hold(sandbox: Sandbox) -> None:
        here.run(sandbox, "exec 9>other; flock -n 9; sleep infinity >/dev/null 2>&1 &")

    hold(parent)
    roll_back(parent, snapshot)
    hold(child)
    assert let_go_on(parent) == LOST
    child.kill()
    hold(parent)


@pytest.mark.parametrize("steps", [150, pytest.param(5000, marks=pytest.mark.full)])
def test_every_way_of_reading_sees_every_way_of_writing(pair: Pair, here: Folder, steps: int) -> None:
    script = f"""
        import random
        random.seed(1)
        writer, appender, reader = (os.open("file", flags) for flags in (os.O_RDWR | os.O_CREAT, os.O_WRONLY | os.O_APPEND, 0))
        model = bytearray()
        for step in range({steps}):
            at, data = random.randrange(len(model) + 1), random.randbytes(random.choice([1, 100, 5000, 70000]))
            match random.choice(["write", "burst", "append", "map", "truncate"]):
                case "write":
                    model[at : at + len(data)] = data[: os.pwrite(writer, data, at)]
                case "burst":
                    for start in range(0, len(data), size := len(data) // 14 + 1):
                        os.pwrite(writer, data[start : start + size], at + start)
                    model[at : at + len(data)] = data
                case "append":
                    model += data[: os.write(appender, data)]
                case "map" if data := data[: len(model) - at]:
                    with mmap.mmap(writer, 0) as mapped:
                        mapped[at : at + len(data)] = model[at : at + len(data)] = data
                case "truncate":
                    os.ftruncate(writer, size := random.randrange(150000))
                    model = model[:size].ljust(size, bytes(1))
            fd = random.choice([writer, reader])
            if model and random.random() < 0.3:
                assert mmap.mmap(fd, 0, prot=mmap.PROT_READ)[:] == model, step
            else:
                assert os.pread(fd, len(model) + 1, 0) == model, step
        with open("expected", "wb") as expected:
            expected.write(model)
    """
    here.run(pair[0], python(script))
    here.run(pair[1], "cmp file expected")
