"""How Rayloom compiles: the `device` and `kernel` decorators, their cache, and the time that compiling takes."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeVar

import numba
import numpy as np
import platformdirs
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# All source that Numba compiles, or takes a constant from, lies in these places. A test holds that.
_COMPILED_SOURCES = ("base/jit.py", "geometry/*.py", "**/kernels/**/*.py", "**/*kernels.py")
_OPTIONS = {
    "fastmath": {"nsz", "arcp", "contract", "reassoc"},  # Not `nnan`: bounds checks must still reject a NaN.
    "error_model": "numpy",
    "_nrt": False,  # No reference counts in hot loops. In exchange, the caller allocates every array.
}

i64: Callable[[Any], Any] = np.int64  # A signed index. On a literal, it also keeps Numba from compiling for that value.


def device(function: Function) -> Function:
    """A small function that is inlined into kernels. If it works on scalars, Python can still call it."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def stage(function: Function) -> Function:
    """A larger part of a kernel, with loops of its own, which is called rather than inlined."""
    return register_jitable(**_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that Python calls. It runs on one core without the interpreter lock, and checks no index."""
    folder = cache_folder()
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        compile_lazily = numba.njit(nogil=True, cache=folder is not None, no_cfunc_wrapper=True, **_OPTIONS)
        return compile_lazily(function)
    finally:
        numba.config.CACHE_DIR = users_folder


def compiled_sources() -> list[Path]:
    return sorted({source for pattern in _COMPILED_SOURCES for source in Path(__file__).parents[1].glob(pattern)})


@cache
def cache_folder() -> Path | None:
    """A folder named after all compiled source, since Numba by itself notices edits only in a kernel's own file."""
    digest = hashlib.sha256()
    for source in compiled_sources():
        digest.update(source.read_bytes())
    root = os.environ.get("RAYLOOM_CACHE") or platformdirs.user_cache_dir("rayloom", appauthor=False)
    folder = Path(root) / "kernels" / digest.hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError:  # Numba would fall back on a folder that is not named after the source.
        return None
    return folder


def missing_from_cache(function: Any) -> bool:
    """Of a `kernel`. Where no cache can be written, nothing is missing from it."""
    index = f"{function.__module__.rpartition('.')[2]}.{function.__name__}-*.nbi"
    return cache_folder() is not None and not any(Path(function.stats.cache_path).glob(index))


class CompileWatch(event.Listener):
    """Adds up the time during which any thread compiles kernels, or loads them from the cache."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._lock, self._depth, self._since = threading.Lock(), 0, 0.0

    def on_start(self, _: event.Event) -> None:
        with self._lock:
            if self._depth == 0:
                self._since = time.perf_counter()
            self._depth += 1

    def on_end(self, _: event.Event) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                self.seconds += time.perf_counter() - self._since


_watch = CompileWatch()
event.register("numba:compiler_lock", _watch)


def compile_seconds() -> float:
    """The time that this process has spent on compiling and loading kernels."""
    return _watch.seconds


def working_seconds() -> float:
    """A clock that stands still while kernels compile."""
    return time.perf_counter() - compile_seconds()


compiler_lock: Any = global_compiler_lock  # Whoever holds it stops that clock.


def compiling() -> Any:
    """A block in which another compiler than Numba's own works on a kernel that was not in the cache."""
    return event.trigger_event("numba:compile")


class _FirstCompile(event.Listener):
    def __init__(self, announce: Callable[[], None]) -> None:
        self._pending = [announce]

    def on_start(self, _: event.Event) -> None:
        while self._pending:
            self._pending.pop()()

    def on_end(self, _: event.Event) -> None:
        pass


@contextmanager
def on_first_compile(announce: Callable[[], None]) -> Iterator[None]:
    """Call `announce` once if, inside the block, a kernel turns out not to be in the cache."""
    with event.install_listener("numba:compile", _FirstCompile(announce)):
        yield
