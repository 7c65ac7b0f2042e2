"""The code in docs/data.md, run as it stands but for the number of updates."""

import re
import shlex
from pathlib import Path

from tiller.cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")


def test_the_walk_from_a_csv_to_a_policy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
        if language == "python":
            exec(code, names)
        elif language == "sh":
            for command in code.replace("\\\n", "").splitlines():
                command = command.replace("--updates 2000", "--updates 300" if "iql" in command else "--updates 2")
                main(shlex.split(command)[1:])
        else:
            printed = capsys.readouterr().out
            assert [line for line in code.splitlines() if line.removesuffix("...") not in printed] == []
    # The logged valve averages 0.5 in any room. It is best wide open in the cold one, and shut in the warm one.
    assert names["cold"][0] - 0.1 > 0.5 > names["warm"][0]
    assert names["data"].lengths.tolist() == [48] * 50
