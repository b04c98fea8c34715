import os
import socket
import sys
import time

import pytest

from judge_generate.tasks.sandbox import Limits, run_python, sandbox_problem

pytestmark = pytest.mark.skipif(sandbox_problem() is not None, reason=str(sandbox_problem()))


def test_ordinary_programs_run():
    program = "import decimal, random, threading\nt = threading.Thread(target=lambda: print(input()[::-1]))\nt.start()"
    assert run_python(program, "é1\n") == "1é\n"
    assert run_python("raise ValueError") is None


def test_a_set_has_the_same_order_in_every_run():
    assert len({run_python("print(set('abcdefgh'))") for _ in range(3)}) == 1


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.mark.parametrize(
    "program",
    [
        "open({secret!r}).read()",
        "open({secret!r} + '.new', 'w')",
        "open({project!r}).read()",
        "import socket; socket.create_connection(('127.0.0.1', {port}), 2)",
        "import os; os.kill({pid}, 0)",
        "import os; os.fork()",
        "import subprocess; subprocess.run([{python!r}, '-c', ''])",
        "import ctypes; assert ctypes.CDLL(None).memfd_create(b'more', 0) >= 0",
    ],
)
def test_what_works_outside_the_sandbox_fails_inside(program, tmp_path, listener):
    (tmp_path / "secret").write_text("x")
    port = listener.getsockname()[1]
    names = dict(secret=str(tmp_path / "secret"), project=__file__, pid=os.getpid(), python=sys.executable, port=port)
    assert run_python(program.format(**names)) is None
    assert run_python(program.format(**names), sandboxed=False) == ""


def test_no_folder_is_writable_and_the_environment_stays_outside(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    program = "import os\nprint([d for d in ('/', '/dev', '/tmp', os.__file__) if os.access(d, os.W_OK)], os.environ)"
    output = run_python(program)
    assert output.startswith("[] ") and "secret" not in output


@pytest.mark.parametrize(
    ("program", "limits"),
    [
        ("import time\nwhile time.process_time() < 5: pass", Limits(cpu_seconds=1)),
        ("import time; time.sleep(10)", Limits(seconds=0.3)),
        ("bytearray(2**29)", Limits(memory_bytes=2**28)),
        ("print('x' * 2000, flush=True)", Limits(output_bytes=1000)),
        ("import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))", Limits()),
    ],
)
def test_a_program_that_passes_a_limit_fails(program, limits):
    start = time.monotonic()
    assert run_python(program, limits=limits) is None
    assert time.monotonic() - start < 9  # it was stopped, not awaited
