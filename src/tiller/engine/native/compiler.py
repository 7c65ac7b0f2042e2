"""Finds a C compiler, and keeps what it builds in the user's cache."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import platformdirs
import torch

from tiller.core.atomic import write_atomic

_FLAGS = ("-O2", "-std=gnu11", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-w")
# Loops round after each operator, as torch does, or x * x - x * x would not be 0.
_LOOP_FLAGS = ("-fopenmp-simd", "-fno-trapping-math", "-ffp-contract=off")
_VECTOR_FLAGS = {
    "AVX2": ("-mavx2", "-mfma"),
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mprefer-vector-width=512"),
}
_TIME_LIMIT = 600


class BuildError(Exception):
    pass


class Compiler:
    """One that has built the runtime. It uses the vectors that torch does, so `ATEN_CPU_CAPABILITY` governs both."""

    def __init__(self, command: tuple[str, ...]) -> None:
        capability = torch.backends.cpu.get_cpu_capability()
        is_arm = platform.machine().lower() in ("aarch64", "arm64")
        self.vectors = capability.lower() if capability in _VECTOR_FLAGS else "neon" if is_arm else "portable"
        self._command = (*command, *_FLAGS, *_VECTOR_FLAGS.get(capability, ()))
        self.version = _run([*command, "--version"]).partition("\n")[0]
        self.runtime = self._library(source_text("runtime.c"), ("-ffp-contract=fast",))
        self.runtime.tiller_run.argtypes = (ctypes.c_void_p, ctypes.c_void_p)

    def __str__(self) -> str:
        return f"{self.vectors}, {self.version}"

    def loops(self, functions: str) -> ctypes.CDLL:
        return self._library(source_text("loops.h") + functions, _LOOP_FLAGS)

    def _library(self, source: str, flags: tuple[str, ...]) -> ctypes.CDLL:
        command = (*self._command, *flags)
        key = _digest(
            repr((source, command, self.version, sys.platform, platform.machine(), platform.libc_ver())).encode()
        )
        folder = cache_folder() / key
        # Each file is named by its own digest, since loading a damaged library can kill the process.
        with contextlib.suppress(OSError):
            for path in folder.glob("*.so"):
                if _digest(path.read_bytes()) == path.stem:
                    return ctypes.CDLL(str(path))
        with tempfile.TemporaryDirectory(prefix="tiller-", ignore_cleanup_errors=True) as scratch:
            text, built = Path(scratch, "source.c"), Path(scratch, "built.so")
            text.write_text(source)
            _run([*command, str(text), "-o", str(built), "-lm"])
            content = built.read_bytes()
            try:
                cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
                folder.mkdir(exist_ok=True)
                write_atomic(cached := folder / f"{_digest(content)}.so", content)
                return ctypes.CDLL(str(cached))
            except OSError:  # A cache that cannot be written only costs the next run a build.
                return ctypes.CDLL(str(built))


def find_compiler() -> Compiler:
    """The first that works: that of $CC alone if it is set, and otherwise the system's, then zig's."""
    faults = []
    for command in _commands():
        try:
            return _compiler(command)
        except (BuildError, OSError, AttributeError) as error:
            faults.append(f"{shlex.join(command)} does not work ({error}).")
    raise BuildError(
        " ".join(faults) or "There is no C compiler. Install one, or run: pip install 'tiller-rl[compiler]'"
    )


def cache_folder() -> Path:
    return Path(os.environ.get("TILLER_CACHE") or platformdirs.user_cache_dir("tiller"), "engine")


def source_text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


_compiler = functools.cache(Compiler)


def _commands() -> Iterator[tuple[str, ...]]:
    if chosen := os.environ.get("CC", "").strip():
        yield tuple(shlex.split(chosen))
        return
    yield from ((path,) for path in filter(None, map(shutil.which, ("cc", "gcc", "clang"))))
    if importlib.util.find_spec("ziglang"):
        yield (sys.executable, "-m", "ziglang", "cc")


def _run(command: list[str]) -> str:
    try:
        # In a session of its own, Ctrl-C does not reach it, and so does not pass for a compiler's failure.
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIME_LIMIT, start_new_session=True
        )
    except subprocess.TimeoutExpired:
        raise BuildError(f"The compiler took more than {_TIME_LIMIT} s.") from None
    if done.returncode:
        raise BuildError(f"The compiler failed with status {done.returncode}: {' '.join(done.stderr.split())[:200]}")
    return done.stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
