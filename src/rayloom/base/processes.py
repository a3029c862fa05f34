"""Calling a function in a fresh interpreter, for libraries that cannot share a process with PyTorch.

The child is started with `python -m`, not by `multiprocessing`, which would run the caller's script again.
It gets one line of JSON on stdin, and answers with lines of JSON, each `[kind, value]`, on a private copy of stdout.
"""

import importlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from subprocess import PIPE, Popen
from tempfile import TemporaryFile
from typing import IO, Any

from rayloom.base.errors import RayloomError
from rayloom.base.threads import thread_count, using_threads

# The child shares out its work through `base.threads`, so a pool inside a maths library would only compete with that.
_ONE_THREAD_EACH = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1")

_to_parent: IO[str] | None = None
_sending = threading.Lock()


def call_in_child(target: str, arguments: dict[str, Any], on_message: Callable[[Any], None] = lambda _: None) -> Any:
    """Return `function(**arguments)` for a `target` of "module:function", run with the caller's number of threads.

    Arguments, messages and the result travel as JSON; a path among the arguments arrives as a string.
    `on_message` gets whatever the function passes to `tell_parent`. Nothing that the child prints is shown.
    """
    with started_in_child(target, arguments) as result:
        return result(on_message)


@contextmanager
def started_in_child(target: str, arguments: dict[str, Any]) -> Iterator[Callable[..., Any]]:
    """Begin such a call, and yield `result(on_message)`, which waits for it. The child ends with the block."""
    request = json.dumps([target, arguments, thread_count()], default=os.fspath)
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | _ONE_THREAD_EACH | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with TemporaryFile() as output, Popen(command, stdin=PIPE, stdout=PIPE, stderr=output, env=environment) as child:
        assert child.stdin
        try:
            with suppress(OSError), open(child.stdin.fileno(), "w", closefd=False) as pipe:  # Death is explained later.
                print(request, file=pipe)
            yield partial(_result, target, child, output)
        finally:
            child.kill()
            child.wait()


def _result(
    target: str, child: Popen[bytes], output: IO[bytes], on_message: Callable[[Any], None] = lambda _: None
) -> Any:
    for line in child.stdout or ():
        if not line.endswith(b"\n"):  # The child died in the middle of it.
            break
        kind, value = json.loads(line)
        if kind == "result":
            return value
        if kind == "error":
            raise RayloomError(value)
        on_message(value)
    raise RayloomError(_obituary(target, child.wait(), output))


def tell_parent(message: Any) -> None:
    """Pass `message` to the caller's `on_message`, from any thread. Outside a child, nobody listens."""
    _send("message", message)


def _send(kind: str, value: Any) -> None:
    if _to_parent:
        with _sending:
            print(json.dumps([kind, value]), file=_to_parent, flush=True)


def _obituary(target: str, exit_code: int, output: IO[bytes]) -> str:
    subject = f"The process that ran {target}"
    if exit_code == -9:
        return f"{subject} was killed, perhaps for lack of memory. Close other programs, or use fewer `threads=`."
    output.seek(0)
    lines = output.read().decode(errors="replace").splitlines()
    unindented = [line for line in lines if line[:1].strip() and not line.startswith(("***", "PC: "))]  # No stack dump.
    last_words = f": {unindented[-1][:300].rstrip('.')}" if unindented else ""
    return f"{subject} crashed with exit code {exit_code}{last_words}. Try again, and report it if it happens again."


def _serve() -> None:
    global _to_parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which then kills this process.
    # Never closed: on Windows, closing a descriptor waits for the thread that reads it, so a traceback would hang.
    from_parent, _to_parent = os.fdopen(os.dup(0), "rb", closefd=False), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # On Windows, loading a DLL hangs while a thread waits on stdin.
    os.dup2(2, 1)
    target, arguments, threads = json.loads(from_parent.readline())
    threading.Thread(target=_die_with_parent, args=[from_parent.fileno()], daemon=True).start()
    module, name = target.split(":")
    try:
        with using_threads(threads):
            _send("result", getattr(importlib.import_module(module), name)(**arguments))
    except RayloomError as error:
        _send("error", str(error))
    os._exit(0)  # Skips the teardown of native libraries, which nobody waits for.


def _die_with_parent(pipe: int) -> None:
    os.read(pipe, 1)  # Returns once the parent's end is closed, however the parent ended.
    os._exit(1)


if __name__ == "__main__":
    # Through the module's real name, because that copy holds the `tell_parent` that other modules import.
    importlib.import_module("rayloom.base.processes")._serve()
