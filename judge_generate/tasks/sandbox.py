"""Runs generated Python under bubblewrap: no network, none of the user's files, nowhere to write, one process."""

import errno
import os
import platform
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple


class Limits(NamedTuple):
    cpu_seconds: int = 6
    seconds: float = 20  # far above the CPU time, so that a busy machine does not change an outcome
    memory_bytes: int = 2**30
    output_bytes: int = 2**24


# The limits are set from inside, where they cannot be raised again. Only Linux has all of them.
BOOTSTRAP = """
import resource, site, sys
source, *limits = map(int, sys.argv[1:])
for name, limit in zip(("CPU", "AS", "FSIZE", "NOFILE", "CORE"), (*limits, 32, 0)):
    if name != "AS" or sys.platform == "linux":
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
site.setquit()
del sys.argv[1:]
exec(open(source, errors="replace").read(), globals())
"""
ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "MALLOC_ARENA_MAX": "1"}


class SystemCalls(NamedTuple):
    architecture: int
    clone: int
    refused: tuple[int, ...]


# Each would get memory past the limit on one process, or reach the user's keys: clone3, unshare, memfd_create, shmget,
# msgget, semget, add_key, request_key, keyctl, io_uring_setup, and fork and vfork where they exist.
SYSTEM_CALLS = {
    "x86_64": SystemCalls(0xC000003E, 56, (435, 272, 319, 29, 68, 64, 248, 249, 250, 425, 57, 58)),
    "aarch64": SystemCalls(0xC00000B7, 220, (435, 97, 279, 194, 186, 190, 217, 218, 219, 425)),
}


def run_python(program: str, stdin: str = "", *, sandboxed: bool = True, limits: Limits | None = None) -> str | None:
    """What `program` prints, or None if it fails or passes a limit. It has the standard library only."""
    status, output, _ = _run(program, stdin, sandboxed, limits or Limits())
    return None if status else output


@cache
def sandbox_problem() -> str | None:
    """Why code cannot be sandboxed here, or None if it can."""
    if sys.platform != "linux" or platform.machine() not in SYSTEM_CALLS:
        return "bubblewrap needs Linux on x86-64 or Arm64"
    if shutil.which("bwrap") is None:
        return "bubblewrap (`bwrap`) is not installed"
    status, _, errors = _run("", "", True, Limits())
    return f"bubblewrap does not work here ({errors.strip()})" if status else None


def _run(program: str, stdin: str, sandboxed: bool, limits: Limits) -> tuple[int, str, str]:
    with ExitStack() as stack:

        def file_of(content: bytes = b"") -> IO[bytes]:
            file = stack.enter_context(tempfile.TemporaryFile())
            file.write(content)
            file.seek(0)
            return file

        source, output, errors = file_of(program.encode(errors="replace")).fileno(), file_of(), file_of()
        python = Path(sys.executable if not sandboxed else _base_python())
        numbers = source, limits.cpu_seconds, limits.memory_bytes, limits.output_bytes
        command, descriptors = [str(python), "-S", "-P", "-B", "-c", BOOTSTRAP, *map(str, numbers)], [source]
        if sandboxed:
            descriptors.append(file_of(_seccomp_filter()).fileno())
            command = [*_bubblewrap(python), "--seccomp", str(descriptors[-1]), *command]
        process = subprocess.Popen(
            command,
            stdin=file_of(stdin.encode(errors="replace")),
            stdout=output,
            stderr=errors,
            cwd=stack.enter_context(tempfile.TemporaryDirectory()),
            env=ENVIRONMENT,
            pass_fds=descriptors,
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(limits.seconds)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        return process.wait(), _text_of(output), _text_of(errors)


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _base_python() -> Path:
    """A virtual environment's own folder stays outside."""
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def _bubblewrap(python: Path) -> list[str]:
    # Not all of /usr: containers often keep the user's project in /usr/src.
    libraries = [Path(root, name) for root in ("/", "/usr", python.parents[1]) for name in ("lib", "lib64")]
    command = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--die-with-parent", "--new-session"]
    for path in map(str, [*libraries, "/etc/ld.so.cache", python]):
        command += ["--ro-bind-try", path, path]
    for device in ("/dev/null", "/dev/urandom"):
        command += ["--dev-bind", device, device]
    return [*command, "--cap-drop", "ALL", "--remount-ro", "/", "--chdir", "/"]


def _seccomp_filter() -> bytes:
    """A classic BPF program over `struct seccomp_data`. `clone` may start threads, which share the memory limit."""
    calls = SYSTEM_CALLS[platform.machine()]
    load, if_equal, if_at_least, if_any_bit, give = 0x20, 0x15, 0x35, 0x45, 0x06
    number, architecture, first_argument = 0, 4, 16
    x32_calls, clone_thread = 0x40000000, 0x10000
    allow, refuse = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x50000 | errno.ENOSYS)
    # Each is (operation, steps to skip if true, steps to skip if false, operand).
    steps = [(load, 0, 0, architecture), (if_equal, 1, 0, calls.architecture), refuse]
    steps += [(load, 0, 0, number), (if_at_least, 0, 1, x32_calls), refuse]
    for call in calls.refused:
        steps += [(if_equal, 0, 1, call), refuse]
    steps += [(if_equal, 0, 3, calls.clone), (load, 0, 0, first_argument), (if_any_bit, 1, 0, clone_thread), refuse]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, allow])
