"""Runs the engine's tests of operators and passes on other compilers and processors, and under the sanitizers.

For some targets each program is built as an executable of its own, in which every buffer is a separate allocation.
NEON needs the `compiler` extra and Debian's qemu-user-static.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pytest
import torch

from tiller.engine.native import codegen, compiler
from tiller.engine.native.instructions import Loop
from tiller.engine.native.program import NativeProgram
from tiller.engine.recording import Call, View

ZIG = (sys.executable, "-m", "ziglang", "cc")
SANITIZED = ("cc", "-mavx2", "-mfma", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
EXECUTABLES = {  # How to build one, and what runs it.
    "sanitizers": (SANITIZED, ()),
    "sixteen lanes": ((*SANITIZED, "-D__AVX512F__"), ()),  # The tiles of AVX-512, in whatever vectors there are.
    "neon": ((*ZIG, "-target", "aarch64-linux-musl"), ("qemu-aarch64-static",)),
}
ENVIRONMENTS = {"zig": {"CC": " ".join(ZIG)}, "portable": {"ATEN_CPU_CAPABILITY": "default"}}
TESTS = Path(__file__).parents[1] / "tests" / "engine" / "native"


def main_function(program: Any) -> tuple[str, list[int]]:
    """C that reads each buffer from its input, runs the program, and writes them out. Also gives their order."""
    bodies, buffers, lines = dict[str, int](), dict[int, int](), []

    def text(word: codegen.Word) -> str:
        if not isinstance(word, View):
            return f"{codegen.number_word(word) % 2**64}u"
        return f"(intptr_t)(b[{buffers.setdefault(word.buffer, len(buffers))}] + {word.offset * word.dtype.itemsize})"

    for each in program.instructions:
        body, words = codegen.function_of(each) if isinstance(each, Loop) else ("", codegen.product_words(each))
        name = f"loop{bodies.setdefault(body, len(bodies))}" if body else "tiller_product"
        lines.append(f"fault |= {name}((int64_t[]){{{', '.join(map(text, words))}, (intptr_t)scratch}});")
    sizes = ", ".join(str(program.sizes[buffer]) for buffer in buffers)
    calls, each_buffer = "\n".join(lines), f"for (int i = 0; i < {len(buffers)}; i++)"
    return (
        f"""{compiler.source_text("loops.h")}{codegen.source_of(bodies)}
        #include <stdio.h>
        #include <stdlib.h>
        int tiller_product(const int64_t *);
        int64_t tiller_scratch_bytes(void);
        static char *b[{len(buffers)}], *scratch;
        static const size_t sizes[] = {{{sizes}}};
        #ifndef __clang__
        __attribute__((optimize("O0"), no_sanitize("address", "undefined")))
        #endif
        int main(void) {{
          int fault = 0;
          scratch = malloc(tiller_scratch_bytes());
          {each_buffer} fread(b[i] = malloc(sizes[i]), 1, sizes[i], stdin);
          {calls}
          {each_buffer} fwrite(b[i], 1, sizes[i], stdout);
          return fault ? 3 : 0;
        }}""",
        list(buffers),
    )


def run_as_executables(build: tuple[str, ...], runner: tuple[str, ...], folder: Path) -> None:
    flags, in_process = [flag for flag in compiler._FLAGS if flag != "-shared"], NativeProgram.run
    (folder / "runtime.c").write_text(compiler.source_text("runtime.c"))
    subprocess.run([*build, *flags, "-ffp-contract=fast", "-c", "runtime.c", "-o", "runtime.o"], cwd=folder, check=True)

    def run(program: Any) -> None:
        if any(isinstance(each, Call) for each in program.instructions):
            return in_process(program)
        source, buffers = main_function(program)
        (folder / "main.c").write_text(source)
        command = [*build, *flags, *compiler._LOOP_FLAGS, "main.c", "runtime.o", "-o", "main", "-lm"]
        subprocess.run(command, cwd=folder, check=True)
        memory = [program._tensor(View(each, torch.uint8, (program.sizes[each],), (1,), 0)) for each in buffers]
        done = subprocess.run(
            [*runner, folder / "main"], input=torch.cat(memory).numpy().tobytes(), capture_output=True
        )
        assert not done.stderr, done.stderr.decode()
        if done.returncode == 3:
            raise IndexError
        results = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8).split(list(map(len, memory)))
        for place, result in zip(memory, results, strict=True):
            place.copy_(result)

    NativeProgram.run = run


def unshared(instructions: Any, sizes: list[int], *rest: Any) -> tuple[dict[int, int], int]:
    """A plan in which no buffer takes another's place, so that all can be read back."""
    ends = torch.tensor([0, *((size // 64 + 1) * 64 for size in sizes)]).cumsum(0).tolist()
    return dict(enumerate(ends)), ends[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=[*EXECUTABLES, *ENVIRONMENTS])
    parser.add_argument("--seeds", type=int, default=4)
    options = parser.parse_args()
    os.environ["TILLER_TEST_SEEDS"] = str(options.seeds)
    arguments = ["-q", str(TESTS / "test_operators.py"), str(TESTS / "test_passes.py"), "--tb=short"]
    if options.target in ENVIRONMENTS:
        command = [sys.executable, "-m", "pytest", *arguments]
        sys.exit(subprocess.run(command, env=os.environ | ENVIRONMENTS[options.target]).returncode)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("tiller.engine.native.program.plan", unshared)
        run_as_executables(*EXECUTABLES[options.target], Path(folder))
        sys.exit(pytest.main([*arguments, "-k", "not share_memory"]))


if __name__ == "__main__":
    main()
