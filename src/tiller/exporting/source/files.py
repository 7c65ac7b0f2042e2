"""The files of an export as source code, each shown to act as the policy does before it is handed over."""

import logging
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tiller.core import TillerError
from tiller.exporting.graph import StepGraph
from tiller.exporting.source.c import CFiles
from tiller.exporting.source.interpreter import Interpreter
from tiller.exporting.source.step import build_program
from tiller.exporting.source.structured_text import FunctionBlock
from tiller.exporting.source.vectors import Vectors, make_vectors

_log = logging.getLogger("tiller")
SOURCE = (".c", ".st")
MOST_PLC_BYTES = 128 * 1024
_BAD = 3.3e38


def source_paths(to: Path) -> list[Path]:
    """`to`, and the files that go with it."""
    if to.suffix.lower() == ".st":
        return [to, to.with_name(f"{to.stem}_test.csv")]
    if not re.fullmatch(r"\w[\w.-]*", to.stem, re.ASCII) or to.suffix != ".c":
        raise TillerError(f"A C file's name may hold only a to z, A to Z, digits, _, - and ., and {to.name} does not.")
    return [to, to.with_suffix(".h"), to.with_name(f"{to.stem}_test.c")]


def checked_source(graph: StepGraph, to: Path) -> list[str]:
    """The texts of `source_paths(to)`."""
    return _structured_text(graph, to) if to.suffix.lower() == ".st" else _c(graph, to)


def _structured_text(graph: StepGraph, to: Path) -> list[str]:
    program = build_program(graph, switches=True)
    if (size := sum(map(program.size, ("constant", "state", "local")))) > MOST_PLC_BYTES:
        raise TillerError(
            f"This policy needs {size / 1024:,.0f} KiB, and a function block is kept to {MOST_PLC_BYTES // 1024}. Train"
            " a smaller one, as with --agent.hidden 64 64, or train pid or pathwise. Or export this one as .c."
        )
    block, vectors = FunctionBlock(program, to.stem), make_vectors(graph)
    # Some PLCs stop on NaN and infinity. A number past every valid range is just as bad a reading.
    finite = np.nan_to_num(vectors.readings, nan=_BAD, posinf=_BAD, neginf=-_BAD)
    vectors = vectors._replace(readings=finite)
    _require_same(*_interpreted(block, vectors), vectors)
    return [block.source(), block.test(vectors)]


def _c(graph: StepGraph, to: Path) -> list[str]:
    files, vectors = CFiles(build_program(graph, switches=False), to.stem), make_vectors(graph)
    texts = [files.source(), files.header(), files.test(vectors)]
    if compiler := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        _require_same(*_compiled(compiler, dict(zip(source_paths(Path(to.name)), texts, strict=True))), vectors)
    else:
        _require_same(*_interpreted(FunctionBlock(build_program(graph, switches=True), to.stem), vectors), vectors)
        _log.warning(
            "No C compiler was found, so the same steps were checked as Structured Text, and the C itself has not been"
            f" run. Run {to.stem}_test.c with your own compiler."
        )
    return texts


def _interpreted(block: FunctionBlock, vectors: Vectors) -> tuple[int, float]:
    """How many steps differ, and by how much at most."""
    call, names = Interpreter(block.source()), [name.lower() for name in block.outputs]
    steps = [call(automatic=True, **dict(zip(block.inputs, row, strict=True))) for row in vectors.readings]
    differences = np.abs([[step[name] for name in names] for step in steps] - vectors.actions)
    same = (differences <= vectors.tolerance).all(1) & ([step["status"] for step in steps] == vectors.statuses)
    return int((~same).sum()), float(differences.max())


def _compiled(compiler: str, texts: dict[Path, str]) -> tuple[int, float]:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in texts.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        sources, program = [str(name) for name in texts if name.suffix == ".c"], Path(folder, "check.exe")
        command = [compiler, "-std=c99", "-DTEST_MAIN", *sources, "-lm", "-o", str(program)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        done = done if done.returncode else subprocess.run([program], capture_output=True, text=True)
    if not (words := done.stdout.split()):
        raise TillerError(f"The C could not be checked with {compiler}, so it was not written. {done.stderr[:500]}")
    return int(words[0]), float(words[-1])


def _require_same(differing: int, largest: float, vectors: Vectors) -> None:
    if differing:
        raise TillerError(
            f"The export differs from the policy in {differing} of {len(vectors.readings)} steps, so it was not"
            f" written. The largest difference is {largest:.3g}. It computes in float32: if a reading varies only past"
            " its sixth digit, subtract its usual value before you train."
        )
