"""`run_code` in JavaScript, TypeScript, bash and an image's own Jupyter kernels."""

import base64
import json
from typing import Any

import e2b
import pytest
from e2b_code_interpreter import Sandbox
from raw import request
from states import Tracker, call
from test_interpreter import SLOW, failure, run

pytestmark = pytest.mark.machine_only

TRICKY = 'it\'s "é" $HOME `a`\n\\'


def js(interpreter: Sandbox, code: str, **options: Any) -> str | None:
    return run(interpreter, code, language="js", **SLOW, **options).text


def bash(interpreter: Sandbox, code: str, **options: Any) -> str:
    return "".join(run(interpreter, code, language="bash", **SLOW, **options).logs.stdout)


def abandon(interpreter: Sandbox, code: str, **options: Any) -> None:
    """Hangs up at the cell's first output."""

    def leave(_: object) -> None:
        raise InterruptedError

    with pytest.raises(InterruptedError):
        interpreter.run_code(code, on_stdout=leave, timeout=600, **SLOW, **options)


def install_kernelspec(interpreter: Sandbox, name: str, **spec: Any) -> None:
    interpreter.files.write(f"/usr/share/jupyter/kernels/{name}/kernel.json", json.dumps(spec), user="root")


def test_javascript_is_listed_before_it_runs_and_that_context_is_its_default(interpreter: Sandbox) -> None:
    python, javascript = interpreter.list_code_contexts()
    assert (python.language, javascript.language) == ("python", "javascript")
    assert interpreter.commands.run("pgrep -cx node || true").stdout == "0\n"
    first = run(interpreter, "const where = process.cwd(); console.log('é😀')", language="JavaScript")
    assert (first.execution_count, first.logs.stdout, first.results) == (1, ["é😀\n"], [])
    second = run(interpreter, "where", context=javascript)
    assert (second.execution_count, second.text) == (2, "/home/user")


def test_javascript_declarations_last_and_can_be_made_again(interpreter: Sandbox) -> None:
    code = """
        const a = 1, { b, c: [d = 3] } = { b: await 2, c: [] }
        const early = total()
        function total() { return a + extra() }
        function extra() { return 10 }
        class Box { static size = 4 }
        for (var i = 0; i < 5; i++) {}
    """
    assert js(interpreter, code) is None
    again = "let a = 100; function extra() { return 20 }; [early, total(), b, d, Box.size, i]"
    assert js(interpreter, again) == "[ 11, 120, 2, 3, 4, 5 ]"


def test_javascript_loads_modules_from_its_folder(interpreter: Sandbox) -> None:
    interpreter.files.write("mine.mjs", "export default 1; export const two = 2")
    js(interpreter, "import one, { two as second } from './mine.mjs'\nimport * as path from 'path'")
    code = "const crypto = require('crypto'); [one, second, path.sep, (await import('os')).type(), !!crypto.createHash]"
    assert js(interpreter, code) == "[ 1, 2, '/', 'Linux', true ]"
    assert failure(interpreter, "import { three } from './mine.mjs'", language="js")[0] == "SyntaxError"


def test_javascript_errors(interpreter: Sandbox) -> None:
    execution = interpreter.run_code("console.error('before')\n\nmissing", language="js", **SLOW)
    assert execution.logs.stderr == ["before\n"]
    assert (execution.error.name, execution.error.value) == ("ReferenceError", "missing is not defined")
    assert f"cell-{execution.execution_count}:3:" in execution.error.traceback.splitlines()[-1]
    assert failure(interpreter, "let (", language="js")[0] == "SyntaxError"
    assert failure(interpreter, "throw 'text'", language="js") == ("Error", "text")
    assert failure(interpreter, "void Promise.reject(new TypeError('lost'))", language="js") == ("TypeError", "lost")
    late = "await new Promise(() => setTimeout(() => { throw new RangeError('late') }))"
    assert failure(interpreter, late, language="js") == ("RangeError", "late")


def test_javascript_results(interpreter: Sandbox) -> None:
    code = "display({ 'image/png': Buffer.from('png'), 'text/html': '<b>' }, { raw: true }); ({ a: [1, 'é'] })"
    shown, main = run(interpreter, code, language="js", **SLOW).results
    assert (shown.is_main_result, base64.b64decode(shown.png), shown.html) == (False, b"png", "<b>")
    assert (main.is_main_result, main.json) == (True, {"a": [1, "é"]})
    assert js(interpreter, f"Promise.resolve({json.dumps(TRICKY)})") == TRICKY


def test_javascript_output_is_whole_and_in_its_cell(interpreter: Sandbox) -> None:
    code = (
        "console.log('a' + '€'.repeat(100_000)); void require('child_process').execSync('echo b', { stdio: 'inherit' })"
    )
    assert "".join(run(interpreter, code, language="js", **SLOW).logs.stdout) == f"a{'€' * 100_000}\nb\n"


@pytest.mark.parametrize("wait", ["for (;;);", "await new Promise((resolve) => { globalThis.release = resolve })"])
def test_leaving_ends_a_javascript_cell_for_good_and_keeps_the_state(interpreter: Sandbox, wait: str) -> None:
    abandon(interpreter, f"let step = 1; console.log(); {wait}; step = 2", language="js")
    assert js(interpreter, "globalThis.release?.(); await new Promise(setImmediate); step") == "1"


def test_an_interrupt_at_the_end_of_a_script_reaches_the_cell_and_its_listener(interpreter: Sandbox) -> None:
    js(interpreter, "let heard = 0; const listener = () => heard++; process.on('SIGINT', listener); heard")
    # These interrupts arrive around the moment at which Node stops watching the script.
    for turns in range(0, 100_000, 10_000):
        abandon(
            interpreter, f"console.log(); for (let n = {turns}; n--; ); await new Promise(() => {{}})", language="js"
        )
    abandon(interpreter, "await null; heard = 0; setTimeout(console.log); await new Promise(() => {})", language="js")
    assert js(interpreter, "process.off('SIGINT', listener); heard") == "1"


def test_javascript_output_goes_on_after_an_interrupt_in_the_middle_of_a_write(interpreter: Sandbox) -> None:
    # This makes the next write last until the cell is interrupted.
    stall = "delete process.stdout._write; require('fs').writeSync(1, 'stalled'); for (;;);"
    abandon(interpreter, f"process.stdout._write = () => {{ {stall} }}; console.log()", language="js")
    code = "console.log('a'); await new Promise((done) => process.stdout.write('620a', 'hex', done))"
    assert "".join(run(interpreter, code, language="js").logs.stdout) == "a\nb\n"


def test_typescript(interpreter: Sandbox) -> None:
    code = "import { EOL, type CpuInfo } from 'os'; enum Side { Left, Right }; const n: number = await 1"
    run(interpreter, code, language="ts", **SLOW)
    assert run(interpreter, "[EOL, Side.Right, n] as unknown[]", language="typescript").results[0].json == ["\n", 1, 1]
    assert failure(interpreter, "let x: = 1", language="ts")[0] == "SyntaxError"


def test_variables_of_the_sandbox_and_of_one_run(interpreter: Sandbox) -> None:
    once = {"FROM_SANDBOX": "x", "ONCE": TRICKY}
    for say, code in [
        (js, "`${process.env.FROM_SANDBOX} ${process.env.ONCE ?? 'unset'}`"),
        (bash, """sh -c 'printf %s "$FROM_SANDBOX ${ONCE-unset}"'"""),
    ]:
        assert say(interpreter, code, envs=once) == f"x {TRICKY}"
        assert say(interpreter, code) == "given unset"
    with pytest.raises(e2b.SandboxException, match='cannot set "A-B" in a running bash'):
        bash(interpreter, "true", envs={"A-B": "1"})


def test_bash_keeps_its_state_through_failures_and_interrupts(interpreter: Sandbox) -> None:
    assert bash(interpreter, "pwd; cat; cd /tmp; step=1; say() { echo $step $PWD; }") == "/home/user\n"
    for code, status in [
        ("false", "1"),
        ("if then", "2"),
        ("f() { exit 3; }; f; step=2", "3"),
        ("set -e; (exit 4); step=2", "4"),
    ]:
        assert failure(interpreter, code, language="bash") == ("ExitStatus", status)
    abandon(interpreter, "sh -c 'echo; exec sleep 10000'; step=2", language="bash")
    execution = run(interpreter, "PS1=prompt; false; say; echo no >&2; exit 0; say", language="bash")
    assert (execution.logs.stdout, execution.logs.stderr) == (["1 /tmp\n"], ["no\n"])


def test_bash_results(interpreter: Sandbox) -> None:
    code = r"printf '\x89P' | display; echo '<é>' | display text/html; printf '[\n1]' | display application/json"
    image, page, value = run(interpreter, code, language="bash", **SLOW).results
    assert (base64.b64decode(image.png), page.html, value.json) == (b"\x89P", "<é>\n", [1])


def test_a_context_has_its_folder_and_outlives_its_kernel(interpreter: Sandbox) -> None:
    context = interpreter.create_code_context(language="bash", cwd="/usr", **SLOW)
    died = interpreter.run_code("mine=1; echo last; kill -9 $$", context=context)
    assert (died.logs.stdout, died.error.name) == (["last\n"], "KernelDied")
    assert run(interpreter, "echo $PWD $mine; mine=2", context=context).logs.stdout == ["/usr\n"]
    interpreter.restart_code_context(context)
    after = run(interpreter, "echo $PWD $mine", context=context)
    assert (after.logs.stdout, after.execution_count) == (["/usr\n"], 1)


@pytest.mark.full
def test_a_kernel_that_ignores_interrupts_is_replaced(interpreter: Sandbox) -> None:
    abandon(interpreter, "await 1; console.log(); for (;;);", language="js")
    assert "kernel died" in run(interpreter, "1", language="js").logs.stderr[0]


@pytest.mark.full
def test_an_oversized_result_is_an_error_and_not_a_gap(interpreter: Sandbox) -> None:
    assert failure(interpreter, "'x'.repeat(33 << 20)", language="js", **SLOW)[0] == "OutputLost"
    assert js(interpreter, "'still here'") == "still here"


def test_what_cannot_run_is_refused_by_name(interpreter: Sandbox) -> None:
    with pytest.raises(e2b.SandboxException, match='"cobol".*Jupyter kernel.*javascript'):
        interpreter.run_code("1", language="cobol")
    install_kernelspec(interpreter, "empty", argv=[])
    with pytest.raises(e2b.SandboxException, match="empty/kernel.json.*argv"):
        interpreter.run_code("1", language="empty")
    install_kernelspec(interpreter, "broken", argv=["sh", "-c", "echo no licence >&2; exit 7"])
    with pytest.raises(e2b.SandboxException, match=r"(?s)broken kernel did not start.*7.*no licence"):
        interpreter.create_code_context(language="broken", **SLOW)


def test_an_installed_kernel_is_found_by_its_language(interpreter: Sandbox) -> None:
    argv = ["python3", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    env = {"OWN": "${FROM_SANDBOX}!"}
    install_kernelspec(interpreter, "other", argv=argv, language="Snake", env=env, interrupt_mode="message")
    context = interpreter.create_code_context(language="snake", cwd="/tmp", **SLOW)
    first = run(interpreter, "import os, time; print(os.getcwd()); os.environ['OWN']", context=context)
    assert (first.execution_count, "".join(first.logs.stdout), first.text) == (1, "/tmp\n", "given!")
    error = interpreter.run_code("1 / 0", context=context, timeout=600).error
    assert error.name == "ZeroDivisionError" and "1 / 0" in error.traceback and "\x1b" not in error.traceback
    assert failure(interpreter, "%no_such_magic", context=context)[0] == "UsageError"
    abandon(interpreter, "step = 1; print(flush=True); time.sleep(10000); step = 2", context=context)
    assert run(interpreter, "step", context=context).text == "1"
    with pytest.raises(e2b.SandboxException, match='cannot set "A" in a running snake'):
        interpreter.run_code("1", context=context, envs={"A": "1"})


@pytest.mark.full
def test_an_installed_kernel_of_a_known_language_takes_variables(interpreter: Sandbox) -> None:
    code = "import os; print(os.getenv('FROM_SANDBOX'), os.getenv('ONCE'), end='')"
    first = run(interpreter, code, language="python3", envs={"FROM_SANDBOX": "x", "ONCE": TRICKY}, **SLOW)
    second = run(interpreter, code, language="python3")
    assert ["".join(one.logs.stdout) for one in (first, second)] == [f"x {TRICKY}", "given None"]
    assert (second.execution_count, second.results) == (2, [])


DRAWS = {
    "js": """[Math.random(), crypto.randomUUID(), crypto.getRandomValues(new Uint32Array(2)).join(),
        require('crypto').randomBytes(8).toString('hex'), require('crypto').randomInt(2 ** 40)].join(' ')""",
    "bash": "echo $RANDOM$RANDOM$RANDOM",
    "python": "import ssl, tempfile; print(ssl.RAND_bytes(8).hex(), tempfile.mktemp())",
}


def test_siblings_draw_their_own_numbers_unless_a_cell_gave_a_seed(tracker: Tracker) -> None:
    def draw(sandbox: Sandbox, language: str, **options: Any) -> list[str]:
        done = run(sandbox, DRAWS[language], **SLOW, **(options or {"language": language}))
        return (done.text or "".join(done.logs.stdout)).split()

    parent = tracker.create(sdk=Sandbox)
    seeded = parent.create_code_context(language="bash", **SLOW)
    run(parent, "RANDOM=7", context=seeded, **SLOW)
    for language in DRAWS:
        draw(parent, language)
    first, second = tracker.fork(parent, 2)
    for language in DRAWS:
        pairs = list(zip(draw(first, language), draw(second, language), strict=True))
        assert pairs and all(one != other for one, other in pairs), pairs
    assert draw(first, "bash", context=seeded) == draw(second, "bash", context=seeded)


def test_code_runs_only_with_the_token_unless_the_client_cannot_send_one(
    interpreter: Sandbox, tracker: Tracker
) -> None:
    def execute(sandbox_id: str, **headers: str) -> int:
        route = {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": "49999", **headers}
        return request("POST", "/execute", {"code": "true", "language": "bash"}, route).status

    assert [execute(interpreter.sandbox_id), execute(interpreter.sandbox_id, **{"X-Access-Token": "wrong"})] == [
        401
    ] * 2
    from_inside = """curl -so /dev/null -w '%{http_code}' localhost:49999/execute -d '{"code": "1"}'"""
    assert interpreter.commands.run(from_inside).stdout == "401"
    for fields, status in [({}, 200), ({"secure": False}, 200), ({"secure": True}, 401)]:
        made = call(
            "POST", "/sandboxes", 201, {"templateID": "base", "timeout": 600, "metadata": tracker.metadata, **fields}
        )
        assert execute(made["sandboxID"]) == status
