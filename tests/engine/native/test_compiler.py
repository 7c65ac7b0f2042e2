"""Whatever is wrong with the compiler or the cache, the run finishes."""

import concurrent.futures
import json
import shutil
import sys

import pytest
import torch
from tiny_runs import CASES, QUIET, assert_same_tensors

import tiller
from tiller.engine.native import compiler


@pytest.fixture(autouse=True)
def _new_process():
    compiler._compiler.cache_clear()
    yield
    compiler._compiler.cache_clear()


@pytest.fixture
def train(log, tmp_path):
    return lambda name, engine="native": tiller.train(
        CASES["bc"][0], data=log, updates=5, engine=engine, out=tmp_path / name, **QUIET
    )


def engine_of(run):
    return json.loads((run.path / "provenance.json").read_text())["starts"][-1]["hardware"]["engine"]


def test_with_no_compiler_one_line_says_how_to_get_one(train, monkeypatch, caplog):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    run = train("run")
    assert [each for each in caplog.messages if "torch" in each] == [
        "This runs in plain torch, which is several times slower. There is no C compiler."
        " Install one, or run: pip install 'tiller-rl[compiler]'"
    ]
    assert engine_of(run) == "torch"
    assert_same_tensors(run, train("plain", "torch"))


@pytest.mark.parametrize(
    "script", ["raise SystemExit('no headers')", "import sys; '-o' in sys.argv and open(sys.argv[-2], 'w').write('x')"]
)
def test_a_compiler_that_fails_or_writes_rubbish_gives_torchs_run(script, train, tmp_path, monkeypatch, caplog):
    (tmp_path / "cc.py").write_text(script)
    monkeypatch.setenv("CC", f"'{sys.executable}' '{tmp_path / 'cc.py'}'")
    assert_same_tensors(train("run"), train("plain", "torch"))
    assert "does not work" in caplog.text


def test_a_compiler_that_gives_wrong_code_is_caught(train, monkeypatch, caplog):
    text = compiler.source_text
    monkeypatch.setattr(compiler, "source_text", lambda name: text(name).replace("(grown + 2)", "(grown + 2.1f)"))
    assert_same_tensors(train("run"), train("plain", "torch"), atol=1e-6)
    assert "more than rounding" in caplog.text


def test_a_damaged_cache_is_built_again_and_one_that_cannot_be_written_is_passed_over(
    train, tmp_path, monkeypatch, caplog
):
    whole, usual = train("whole"), compiler.cache_folder()
    shutil.copytree(usual, tmp_path / "cache" / "engine", ignore=shutil.ignore_patterns(".*"))
    for path in (tmp_path / "cache").rglob("*.so"):
        path.write_bytes(path.read_bytes()[:5000])
    (tmp_path / "file").touch()
    for name in ("cache", "file"):
        monkeypatch.setenv("TILLER_CACHE", str(tmp_path / name))
        assert_same_tensors(whole, run := train(f"with {name}"))
        assert engine_of(run).startswith("native")
    assert "torch" not in caplog.text
    assert not list(whole.path.rglob("*.so"))


def test_builds_of_one_source_at_once_all_succeed_and_later_ones_need_no_compiler(monkeypatch):
    found, source = compiler.find_compiler(), f"int answer(void) {{ return 7; }} /* {torch.seed()} */"
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert [each.answer() for each in pool.map(found.loops, [source] * 4)] == [7] * 4
    monkeypatch.setattr(compiler, "_run", None)
    assert found.loops(source).answer() == 7
