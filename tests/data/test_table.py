import pytest

from tiller import Columns, TillerError, inspect, load_dataset
from tiller.core import Box, Discrete, Specs
from tiller.data.fitting import fit_to_specs

CLEAN = "episode,obs,action,reward,terminated\n1,20.5,0.25,1.5,0\n1,21,-0.5,2,1\n2,1250,0.75,-3,0\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **columns):
        path = tmp_path / "log [1].csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_dataset(path, columns=Columns(**columns))

    return read


def warned(data, words):
    return any(words in warning for warning in data.warnings)


SAVED = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "line of spaces": CLEAN.replace("\n2,", "\n   \n2,"),
    "bare separators": CLEAN + ",,,,\n\n",
    "title": "Plant log, week 3\n\n" + CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "spaces and capitals": CLEAN.replace(",", " , ").upper(),
    "worded flags": CLEAN.replace(",0\n", ",False\n").replace(",1\n", ",TRUE\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, form):
    data = read(SAVED[form])
    assert data.observations.tolist() == [[20.5], [21], [1250]]
    assert data.actions.tolist() == [[0.25], [-0.5], [0.75]]
    assert data.rewards.tolist() == [1.5, 2, -3]
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 1], [True, False])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (CLEAN.splitlines()[0], "no rows"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace(",2,", ",NaN,"), r"log \[1\].csv: column 'reward' holds 'NaN' in data row 2"),
        (CLEAN.replace("20.5", ""), "'obs' is empty in data row 1"),
        (CLEAN.replace("1250", '"1,250"'), r"'1,250' \(column 'obs', data row 3\)"),
        (SAVED["decimal commas"].replace("1250", "1.250"), r"'1.250' \(column 'obs', data row 3\)"),
        (CLEAN.replace(",2,1", ",2,2"), "'terminated' holds '2' in data row 2"),
        ("Title\n\n" + CLEAN.replace(",2,1", ""), "data row 2 has 3 cells, but the header has 5"),
        (CLEAN.replace("terminated", "Reward"), "two columns named 'reward'"),
        (CLEAN.replace("reward", "profit"), "no reward column.*--columns.reward.*profit"),
        ("obs,action,action_cost,reward,done\n1,1,1,1,1\n", "'action_cost'.*--columns.action"),
        ("obs_0,obs_1,next_obs_0,action,reward,done\n1,1,1,1,1,1\n", "only some of the observations"),
        ("episode,time,obs,action,reward\n1,31/01/24,0,0,0\n1,01/02/24,0,0,0\n", "'31/01/24'.*--columns.dates"),
        (
            "episode,t,obs,action,reward\n1,0,0,0,0\n1,1,0,0,0\n1,0,0,0,0\n",
            "data row 1 and data row 3 share the id '1'",
        ),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(read, text, message):
    with pytest.raises(TillerError, match=message):
        read(text)


def test_columns_are_named_exactly_or_by_pattern_and_keep_the_order_given(read):
    text = "run,speed [m/s],Temp_A,temp_b,valve,profit,note\nx,1,2,3,0.5,4,hi\n"
    data = read(text, observation=("temp_*", "speed [m/s]"), action=("valve",), reward="profit", episode="run")
    assert data.observations.tolist() == [[2, 3, 1]]
    assert inspect(data).columns["observation"] == ("Temp_A", "temp_b", "speed [m/s]")
    assert warned(data, "not used: note.")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"reward": "rewrd"}, "Did you mean 'reward'"),
        ({"action": ("reward",), "reward": "reward"}, "both the action and the reward"),
        ({"next_observation": ("clock", "done")}, "one column for each observation"),
    ],
)
def test_wrongly_named_columns_are_refused(read, columns, message):
    with pytest.raises(TillerError, match=message):
        read("clock,obs,action,reward,done\n1,1,1,1,1\n", **columns)


def test_numbers_in_exponent_form_do_not_pass_for_the_header(read):
    data = read("0,1,2,3,action,reward,done\n1e-3,2e-3,3e-3,4e-3,5e-1,1e0,1\n", observation=("?",))
    assert data.observations.tolist() == [[0.001, 0.002, 0.003, 0.004]]


@pytest.mark.parametrize("other", ["action_prob", "action_log_prob", "action_mask_0", "action_prev", "state_prev"])
def test_a_column_that_only_starts_with_a_usual_name_is_left_out(read, other):
    data = read(f"state,action,{other},reward,terminal\n5,0,0.5,1,0\n6,1,0.5,1,1\n")
    assert (data.observations.tolist(), data.actions.tolist()) == ([[5], [6]], [0, 1])
    assert warned(data, f"not used: {other}.")


@pytest.mark.parametrize("name", ["next_state_{}", "state_next_{}", "state_{}_next", "new_obs_{}"])
def test_next_observations_pair_up_by_name(read, name):
    data = read(f"state_x,state_y,{name.format('y')},{name.format('x')},action,reward,done\n1,2,4,3,0.5,0,1\n")
    assert data.observations.tolist() == [[1, 2], [3, 4]]


def test_numbered_columns_go_in_numeric_order(read):
    data = read("obs_1,obs_10,obs_2,act1,act0,reward,done\n1,10,2,4,3,0,1\n")
    assert (data.observations.tolist(), data.actions.tolist()) == ([[1, 2, 10]], [[3, 4]])
    assert data.specs.action == Box((2,), [3, 4], [3, 4])


@pytest.mark.parametrize(
    ("flags", "first", "second"),
    [
        ("done,timeout", "1,1", "1,0"),
        ("terminated,done", "0,1", "1,1"),
        ("done,terminated,truncated", "1,0,1", "1,1,0"),
    ],
)
def test_done_at_a_time_limit_is_not_a_termination(read, flags, first, second):
    data = read(f"obs,action,reward,{flags}\n0,0,0,{first}\n0,0,0,{second}\n")
    assert data.terminated.tolist() == [False, True]


def test_done_alone_is_a_reported_guess_that_can_be_overridden(read):
    text = "step,timestamp,obs,action,reward,done\n0,0,0,0,0,1\n"
    assert read(text).terminated.tolist() == [True] and warned(read(text), "--columns.truncated")
    assert read(text, truncated="done").terminated.tolist() == [False]


def test_rows_are_grouped_by_id_and_sorted_by_time_as_numbers(read):
    data = read("episode,t,obs,action,reward\nb,10,3,0,1\na,1,5,0,10\nb,9,2,0,2\nb,2,1,0,4\na,0,4,0,20\n")
    assert data.observations.ravel().tolist() == [1, 2, 3, 4, 5]
    assert data.returns.tolist() == [7, 30] and warned(data, "sorted by 't'")


def test_times_follow_their_offsets_when_the_clocks_go_back(read):
    data = read("ep,time,obs,action,reward\n1,2024-10-27T02:45:00+02:00,1,0,0\n1,2024-10-27T02:15:00+01:00,2,0,0\n")
    assert data.observations.ravel().tolist() == [1, 2]


def test_a_coarse_clock_keeps_the_order_of_the_file(read):
    data = read("ep,t,obs,action,reward\n1,0,3,0,0\n1,0,2,0,0\n1,1,1,0,0\n")
    assert data.observations.ravel().tolist() == [3, 2, 1]


def test_an_id_that_comes_back_and_a_flag_inside_an_id_are_reported(read):
    data = read("ep,obs,action,reward,terminal\n1,0,0,0,1\n2,0,0,0,0\n1,0,0,0,0\n")
    assert data.lengths.tolist() == [1, 1, 1]
    assert warned(data, "'1' comes back in data row 3") and warned(data, "first data row 1, an end flag")


def test_later_messages_count_the_rows_of_the_file_not_the_sorted_steps(read):
    data = read("ep,t,obs,next_obs,action,reward\n1,2,50,51,0,0\n1,1,1,2,1,0\n1,3,51,52,0,0\n1,0,0,1,9,0\n")
    assert data.lengths.tolist() == [2, 2] and warned(data, "first data row 2,")
    with pytest.raises(TillerError, match="hold 9 at data row 4"):
        fit_to_specs(data, Specs(observation=Box((1,)), action=Discrete(2)), "the plant")
