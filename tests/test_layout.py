"""What a command imports, and how large a folder may grow."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import tank

import tiller

SOURCE = Path(tiller.__file__).parent


def modules_after(code, folder):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1].split()


def test_commands_that_only_read_logs_do_not_import_torch(tmp_path):
    tank.write(tmp_path / "plant.csv", tank.rows())
    (tmp_path / "log.csv").write_text("obs,action,reward,terminal\n0.5,0.5,1,0\n-0.5,-0.5,1,1\n")
    code = """
from tiller.cli import main
with_task = "inspect plant.csv --task task.toml --to a.html"
for line in ("--help", "--version", "inspect log.csv", "init plant.csv", with_task):
    try:
        main(line.split())
    except SystemExit as error:
        assert not error.code
"""
    assert "torch" not in modules_after(code, tmp_path)
    assert (tmp_path / "a.html").exists()


def test_loading_a_policy_does_not_import_the_trainer(log, tmp_path):
    tiller.train(tiller.agents.BCConfig(hidden=(4,)), data=log, updates=1, out=tmp_path / "run", progress=False)
    assert "tiller.training" not in modules_after("import tiller\ntiller.load_policy('run')", tmp_path)


def test_no_folder_but_agents_and_cli_has_more_than_sixteen_files():
    counts = Counter(str(path.parent.relative_to(SOURCE)) for path in SOURCE.rglob("*.py"))
    assert {folder for folder, count in counts.items() if count > 16} <= {"agents", "cli"}
