"""Interactive terminals."""

import pytest
from e2b import CommandExitException, CommandHandle, PtySize, Sandbox
from waiting import wait_until


def open_terminal(sbx: Sandbox, cwd: str | None = None) -> CommandHandle:
    return sbx.pty.create(PtySize(rows=24, cols=80), cwd=cwd, timeout=0)


def finish(sbx: Sandbox, terminal: CommandHandle, line: str) -> str:
    """Types a last line, and returns all that the terminal showed."""
    sbx.pty.send_stdin(terminal.pid, f"{line}; exit 0\n".encode())
    shown: list[bytes] = []
    terminal.wait(on_pty=shown.append)
    return b"".join(shown).decode()


def test_the_shell_owns_a_terminal_of_the_given_size(sbx: Sandbox) -> None:
    shown = finish(sbx, open_terminal(sbx), 'echo "<$TERM $(stty size < /dev/tty) $(stat -c %U $(tty))>"')
    assert "<xterm-256color 24 80 user>" in shown


@pytest.mark.machine_only
def test_resize_after_reconnecting(sbx: Sandbox, folder: str) -> None:
    first = open_terminal(sbx, cwd=folder)
    # A shell that is setting up its line editor writes back the size that it has just read.
    sbx.pty.send_stdin(first.pid, b'touch ready; read -r; echo "<$(stty size)>"; exit 0\n')
    wait_until(lambda: sbx.files.exists(f"{folder}/ready"))
    first.disconnect()
    second = sbx.pty.connect(first.pid, timeout=0)
    sbx.pty.resize(second.pid, PtySize(rows=50, cols=132))
    assert "<50 132>" in finish(sbx, second, "")


@pytest.mark.machine_only
def test_output_just_before_the_exit_is_complete(sbx: Sandbox) -> None:
    shown = finish(sbx, open_terminal(sbx), "sleep 1000 & seq 20000")
    assert "".join(f"{number}\r\n" for number in range(1, 20001)) in shown


@pytest.mark.machine_only
def test_control_c_stops_the_job_and_not_the_shell(sbx: Sandbox, folder: str) -> None:
    terminal = open_terminal(sbx, cwd=folder)
    sbx.pty.send_stdin(terminal.pid, b"sleep 1234\n")
    wait_until(lambda: sbx.commands.run("pgrep -fx 'sleep 1234' || true").stdout)
    sbx.pty.send_stdin(terminal.pid, b"\x03")
    assert "<130>" in finish(sbx, terminal, 'echo "<$?>"')


@pytest.mark.machine_only
def test_kill(sbx: Sandbox) -> None:
    terminal = open_terminal(sbx)
    assert sbx.pty.kill(terminal.pid)
    assert not sbx.pty.kill(terminal.pid)
    with pytest.raises(CommandExitException, match="-1"):
        terminal.wait()
