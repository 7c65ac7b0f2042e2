import json

import numpy as np
import pytest
import tank

import tiller
from tiller import Task, TillerError
from tiller.cli import main


def columns_by_role(task):
    roles = ("measurements", "setpoints", "disturbances", "actions", "signals")
    return [[tag.column for tag in getattr(task, role).values()] for role in roles]


@pytest.mark.parametrize("long", [False, True])
def test_tag_conventions_give_the_roles_and_the_draft_trains(long, tmp_path):
    table, header = tank.rows(300), tank.HEADER
    for row in table[100:120]:
        row[4] = 0
    if long:
        table = [[row[0], tag, cell] for row in table for tag, cell in zip(header[1:], row[1:], strict=True)]
    log = tank.write(tmp_path / "log.csv", table, ["Time", "Tag", "Value"] if long else header)
    draft = tiller.init(log, to=tmp_path / "task.toml")
    task = Task.load(draft)
    assert columns_by_role(task) == [["LIC1.PV"], ["LIC1.SP"], ["FI2.PV"], ["LIC1.OP"], ["LIC1.MODE"]]
    assert task.period == 60 and task.keep == "fi2 > 5" and "abs(lic1_sp - next(lic1))" in task.reward
    assert any("confirm low, high" in guess for guess in draft.guesses)
    run = tiller.train(
        tiller.agents.TD3BCConfig(), data=log, task=draft, updates=2, out=tmp_path / "run", progress=False
    )
    action = tiller.Actor(tiller.load_policy(run))({"lic1": 50, "lic1_sp": 55, "fi2": 10, "lic1_op": 40})
    assert 35 <= action[0] <= 45


def test_plain_names_are_guessed_and_marked(tmp_path, capsys):
    header = ["timestamp", "Level (m)", "Level setpoint (m)", "Valve (%)", "Inflow", "Shift"]
    main(
        ["init", str(tank.write(tmp_path / "log.csv", tank.rows(), header)), "--to", str(tmp_path / "t.toml"), "--json"]
    )
    guesses, task = json.loads(capsys.readouterr().out)["guesses"], Task.load(tmp_path / "t.toml")
    assert columns_by_role(task) == [["Level (m)", "Inflow"], ["Level setpoint (m)"], [], ["Valve (%)"], ["Shift"]]
    assert task.setpoints["level_sp"].of == "level"
    assert {"inflow", "valve", "reward"} <= {guess.split(":")[0] for guess in guesses}


def test_a_log_with_no_setpoint_gets_one_to_draw(tmp_path):
    log = tank.write(tmp_path / "log.csv", [[row[0], row[1], row[3]] for row in tank.rows()], ["Time", "T1", "Q1"])
    data = tiller.load_dataset(log, task=tiller.init(log, to=tmp_path / "task.toml"))
    tag, drawn = data.task.setpoints["t1_target"], data.observations[:, 1]
    assert tag.column is None and tag.low <= drawn.min() < drawn.max() <= tag.high


def test_a_header_stays_text(tmp_path):
    odd = 'x"]\nreward = "1" # \\'
    log = tank.write(tmp_path / "log.csv", tank.rows(), [*tank.HEADER[:4], odd, "class"])
    data = tiller.load_dataset(log, task=tiller.init(log, to=tmp_path / "task.toml"))
    assert "next(lic1)" in data.task.reward
    np.testing.assert_array_equal(data.observations[:3, 2], [row[4] for row in tank.rows()[1:4]])


def test_an_edited_task_is_not_overwritten(tmp_path):
    (tmp_path / "task.toml").write_text("# Mine")
    with pytest.raises(TillerError, match="already in use"):
        tiller.init(tank.write(tmp_path / "log.csv", tank.rows()), to=tmp_path / "task.toml")
    assert (tmp_path / "task.toml").read_text() == "# Mine"
