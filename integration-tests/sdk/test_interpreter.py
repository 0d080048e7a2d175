"""`run_code` and its contexts."""

import base64
import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import e2b
import pytest
from e2b_code_interpreter import Execution, Sandbox
from waiting import wait_until

# Starting a kernel can take minutes under nested emulation.
SLOW: dict[str, Any] = {"request_timeout": 600}
DRAW = "import random, numpy; [random.random(), numpy.random.random()]"


def run(interpreter: Sandbox, code: str, **options: Any) -> Execution:
    execution = interpreter.run_code(code, timeout=600, **options)
    assert execution.error is None, execution.error
    return execution


def printed(interpreter: Sandbox, code: str) -> str:
    return "".join(run(interpreter, code).logs.stdout)


def failure(interpreter: Sandbox, code: str, **options: Any) -> tuple[str, str]:
    error = interpreter.run_code(code, timeout=600, **options).error
    assert error is not None
    return error.name, error.value


@pytest.mark.machine_only
def test_a_new_sandbox_is_warm_clean_and_seeded_afresh(interpreter: Sandbox) -> None:
    other = Sandbox.create(timeout=1800)
    try:
        first = run(other, "[[name for name in dir() if name[0] != '_'], 'pandas' in __import__('sys').modules]")
        assert first.execution_count == 1
        names, warm = first.results[0].json
        assert warm and set(names) <= {"In", "Out", "exit", "quit", "get_ipython", "open"}
        theirs, ours = (run(sandbox, DRAW).results[0].json for sandbox in (other, interpreter))
        assert set(theirs).isdisjoint(ours)
    finally:
        other.kill()


def test_state_and_seeds_last_from_cell_to_cell(interpreter: Sandbox) -> None:
    first = run(interpreter, "import random, numpy as np; random.seed(1); np.random.seed(1)")
    assert failure(interpreter, "1 / 0") == ("ZeroDivisionError", "division by zero")
    third = run(interpreter, DRAW)
    assert third.results[0].json == [0.13436424411240122, 0.417022004702574]
    assert third.execution_count == first.execution_count + 2
    assert run(interpreter, "int(np.arange(10).sum())").text == "45"


def test_a_print_is_one_message_and_keeps_every_character(interpreter: Sandbox) -> None:
    logs = run(interpreter, "import sys; print('é\\u2028😀'); print('b', file=sys.stderr)").logs
    assert (logs.stdout, logs.stderr) == (["é\u2028😀\n"], ["b\n"])
    assert printed(interpreter, "print('a\\ud800b')") == "a?b\n"


@pytest.mark.machine_only
def test_thousands_of_messages_all_arrive(interpreter: Sandbox) -> None:
    assert printed(interpreter, "for i in range(2500): print(i, flush=True)").split() == [str(i) for i in range(2500)]


@pytest.mark.machine_only
def test_the_kernel_keeps_nothing_that_a_cell_has_printed(interpreter: Sandbox) -> None:
    run(interpreter, "import sys; text = 'x' * 1000; holders = sys.getrefcount(text)")
    assert printed(interpreter, "print(text)") == "x" * 1000 + "\n"
    assert run(interpreter, "sys.getrefcount(text) - holders").text == "0"


@pytest.mark.machine_only
def test_output_from_below_python_arrives_in_order_and_in_its_cell(interpreter: Sandbox) -> None:
    code = """
        import ctypes, multiprocessing, os, subprocess, sys
        print(1); os.system("echo 2"); print(3)
        subprocess.run(["echo", "4"], stdout=sys.stdout)
        child = multiprocessing.get_context("fork").Process(target=print, args=[5]); child.start(); child.join()
        ctypes.CDLL(None).printf(b"6")
    """
    assert printed(interpreter, code) == "1\n2\n3\n4\n5\n6"
    assert printed(interpreter, "!pwd; id -un").split() == ["/home/user", "root"]


@pytest.mark.machine_only
def test_errors(interpreter: Sandbox) -> None:
    execution = interpreter.run_code("print('before')\nmissing_name")
    assert execution.logs.stdout == ["before\n"]
    assert (execution.error.name, execution.error.value) == ("NameError", "name 'missing_name' is not defined")
    assert "missing_name" in execution.error.traceback and "\x1b" not in execution.error.traceback
    assert failure(interpreter, "def f(:")[0] == "SyntaxError"
    assert failure(interpreter, "%no_such_magic")[0] == "UsageError"
    assert failure(interpreter, "kept = 1; exit(3); kept = 2") == ("SystemExit", "3")
    assert run(interpreter, "kept").text == "1"


@pytest.mark.machine_only
def test_a_cell_that_leaves_stdout_closed_does_not_break_the_next(interpreter: Sandbox) -> None:
    interpreter.run_code("import sys\nwith open('/dev/null', 'w') as sys.stdout: pass")
    assert printed(interpreter, "print('back')") == "back\n"


@pytest.mark.machine_only
def test_oversized_output_is_an_error_and_not_a_gap(interpreter: Sandbox) -> None:
    assert failure(interpreter, "print('x' * (33 << 20))")[0] == "OutputLost"
    assert run(interpreter, "'still here'").text == "still here"


@pytest.mark.machine_only
def test_values_come_as_json_when_they_can(interpreter: Sandbox) -> None:
    code = "import numpy; {'big': 2**80 + 1, 'nan': float('nan'), 'n': numpy.int64(3)}"
    assert run(interpreter, code).results[0].json == {"big": 2**80 + 1, "nan": None, "n": 3}
    [result] = run(interpreter, "{(1, 2): 3}").results
    assert (result.text, result.json) == ("{(1, 2): 3}", None)
    assert run(interpreter, "[0] * 1001").text.count("0") == 1001


@pytest.mark.machine_only
def test_a_data_frame(interpreter: Sandbox) -> None:
    code = "import pandas as pd; pd.DataFrame({'a': [1.5, None], 't': pd.to_datetime(['2020-01-02', None])})"
    [result] = run(interpreter, code).results
    assert result.data == {"a": [1.5, None], "t": ["2020-01-02T00:00:00", None]}
    assert "<table" in result.html


@pytest.mark.machine_only
def test_a_figure_is_displayed_and_is_not_the_main_result(interpreter: Sandbox) -> None:
    figure, main = run(interpreter, "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show(); 7").results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert (figure.is_main_result, main.is_main_result, main.text) == (False, True, "7")
    assert (figure.chart.type, figure.chart.elements[0].points) == ("line", [(0, 1), (1, 2)])


@pytest.mark.machine_only
def test_an_image_is_displayed_when_it_is_shown_or_saved_under_a_name(interpreter: Sandbox) -> None:
    code = (
        "import io, PIL.Image; i = PIL.Image.new('L', (2, 2)); i.show(); i.save('a.gif'); i.save(io.BytesIO(), 'gif')"
    )
    assert [base64.b64decode(result.png)[:4] for result in run(interpreter, code).results] == [b"\x89PNG"] * 2


@pytest.mark.machine_only
def test_an_answer_raised_as_a_base_exception_comes_back_whole(interpreter: Sandbox) -> None:
    code = "class FinalAnswerException(BaseException): pass\nraise FinalAnswerException('é\\n' * 50_000)"
    assert failure(interpreter, code) == ("FinalAnswerException", "é\n" * 50_000)


@pytest.mark.full
def test_what_pip_installs_can_be_imported_at_once(interpreter: Sandbox) -> None:
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "answer = 42")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    interpreter.files.write("tiny-1-py3-none-any.whl", wheel.getvalue())
    assert run(interpreter, "!pip install --no-index tiny-1-py3-none-any.whl\nimport tiny; tiny.answer").text == "42"


@pytest.mark.machine_only
def test_the_port_answers_from_inside(interpreter: Sandbox) -> None:
    assert interpreter.commands.run("curl -sf http://0.0.0.0:49999/health").stdout == "OK"


@pytest.mark.machine_only
def test_variables_of_the_sandbox_and_of_one_run(interpreter: Sandbox) -> None:
    code = "import os; [os.getenv('FROM_SANDBOX'), os.getenv('ONCE')]"
    tricky = 'it\'s "text"\n\\'
    assert run(interpreter, code, envs={"FROM_SANDBOX": "x", "ONCE": tricky}).results[0].json == ["x", tricky]
    assert run(interpreter, code).results[0].json == ["given", None]


@pytest.mark.machine_only
def test_cells_in_one_context_take_turns(interpreter: Sandbox) -> None:
    run(interpreter, "import asyncio; n = 0")
    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(
            lambda _: printed(interpreter, "m = n; await asyncio.sleep(0.2); n = m + 1; print(n)"), range(4)
        )
    assert sorted(seen) == ["1\n", "2\n", "3\n", "4\n"]


@pytest.mark.machine_only
@pytest.mark.parametrize("sleep", ["time.sleep(10000)", "await asyncio.sleep(10000)"])
def test_leaving_interrupts_the_cell_and_keeps_the_state(interpreter: Sandbox, sleep: str) -> None:
    def leave(_: object) -> None:
        raise InterruptedError

    with pytest.raises(InterruptedError):
        interpreter.run_code(f"import asyncio, time; step = 1; print(); {sleep}; step = 2", on_stdout=leave)
    assert run(interpreter, "step").text == "1"


@pytest.mark.machine_only
def test_a_context_is_separate_and_survives_its_kernel(interpreter: Sandbox) -> None:
    context = interpreter.create_code_context(cwd="/tmp", **SLOW)
    assert [listed.cwd for listed in interpreter.list_code_contexts()] == ["/home/user", "/home/user", "/tmp"]
    where = "import os; [os.getcwd(), os.getenv('FROM_SANDBOX'), 'mine' in dir()]"
    run(interpreter, "mine = 1", context=context)
    assert run(interpreter, where, context=context).results[0].json == ["/tmp", "given", True]
    assert run(interpreter, where).results[0].json == ["/home/user", "given", False]

    name, value = failure(interpreter, "os.kill(os.getpid(), 9)", context=context)
    assert name == "KernelDied" and "SIGKILL" in value
    assert run(interpreter, where, context=context).results[0].json == ["/tmp", "given", False]

    pid = run(interpreter, "os.getpid()", context=context).text
    interpreter.commands.run(f"kill -9 {pid}", user="root")
    wait_until(lambda: not interpreter.files.exists(f"/proc/{pid}"))
    assert "kernel died" in run(interpreter, "pass", context=context).logs.stderr[0]

    interpreter.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        interpreter.run_code("1", context=context)


@pytest.mark.machine_only
def test_a_restart_fails_the_running_cell_and_clears_the_state(interpreter: Sandbox) -> None:
    context = interpreter.list_code_contexts()[0]
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(failure, interpreter, "import time; open('/tmp/began', 'w'); time.sleep(10000)")
        wait_until(lambda: interpreter.files.exists("/tmp/began"))
        interpreter.restart_code_context(context)
        assert stuck.result()[0] == "ExecutionAborted"
    after = run(interpreter, "'time' in dir()")
    assert (after.text, after.execution_count) == ("False", 1)
