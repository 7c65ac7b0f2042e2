import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tiller.core.errors import TillerError
from tiller.optim import TargetUpdater, hard_update, make_target, soft_update


def filled(module, value):
    for parameter in module.parameters():
        nn.init.constant_(parameter, value)
    return module


def values(module):
    return {value for parameter in module.parameters() for value in parameter.flatten().tolist()}


def test_make_target_is_a_frozen_copy():
    source = filled(nn.Linear(2, 2), 1)
    target = make_target(source)
    filled(source, 2)
    assert (values(target), target.weight.requires_grad, source.weight.requires_grad) == ({1}, False, True)


def test_parameters_blend_and_batch_norm_statistics_follow():
    target, source = filled(nn.BatchNorm1d(1), 8), filled(nn.BatchNorm1d(1, momentum=1.0), 4)
    source(torch.tensor([[1.0], [3.0]]))
    soft_update(target, source, 0.25)
    assert (values(target), values(source)) == ({7}, {4})
    assert [buffer.item() for buffer in target.buffers()] == [2, 2, 1]


def test_hard_update_is_exact_whatever_the_target_held():
    target, source = filled(nn.Linear(2, 2), torch.nan), nn.Linear(2, 2)
    hard_update([target], [source])
    assert values(target) == values(source)


def test_a_shared_weight_stays_put_and_a_tied_one_blends_once():
    shared, ours, theirs = (filled(nn.Linear(1, 1), value) for value in (3, 8, 0))
    ours.bias = theirs.bias = shared.bias
    soft_update(nn.Sequential(shared, ours, ours), nn.Sequential(shared, theirs, theirs), 0.25)
    assert (values(shared), ours.weight.item()) == ({3}, 6)


def test_a_compiled_source_and_bare_parameters_pair_up():
    target, source = filled(nn.Linear(1, 1), 8), filled(nn.Linear(1, 1), 0)
    soft_update(target, torch.compile(source, backend="eager"), 0.5)
    soft_update(target.parameters(), source.parameters(), 0.5)
    assert values(target) == {2}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nn.Sequential(nn.Linear(1, 2)), r"0.weight is .*\(2, 2\) in the target, .*\(2, 1\)"),
        (nn.Sequential(nn.Linear(2, 2, bias=False)), "0.bias"),
        (nn.Sequential(nn.Linear(2, 2).double()), "float64"),
        (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), "Only one .* has 1"),
        (torch.zeros(2), "Sequential in the target"),
        ([], "Cannot pair"),
    ],
)
def test_mismatched_networks_are_refused_untouched(source, message):
    target = filled(nn.Sequential(nn.Linear(2, 2)), 1)
    with pytest.raises(TillerError, match=message):
        soft_update(target, source, 0.5)
    assert values(target) == {1}


@pytest.mark.parametrize("settings", [{"tau": -0.1}, {"tau": 1.1}, {"tau": torch.nan}, {"tau": 1, "period": 0}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(TillerError, match=list(settings)[-1]):
        TargetUpdater(torch.zeros(1), torch.zeros(1), **settings)


def follow(updater, target, source, calls):
    seen = []
    for value in calls:
        source.fill_(value)
        updater()
        seen.append(target.item())
    return seen


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"tau": 0.5}, [4, 10, 17, 24.5]),
        ({"tau": 0.5, "init_copy": False}, [36, 26, 25, 28.5]),
        ({"tau": 0.5, "period": 2}, [0, 8, 8, 20]),
        ({"tau": 1.0, "period": 2, "delayed": True}, [0, 0, 0, 16]),
        ({"tau": 0.5, "period": 2, "delayed": True, "init_copy": False}, [64, 4, 4, 17]),
    ],
)
def test_updater_sequences(settings, expected):
    target, source = torch.tensor(64.0), torch.tensor(0.0)
    assert follow(TargetUpdater(target, source, **settings), target, source, [8, 16, 24, 32]) == expected


@given(st.sampled_from([0.0, 0.3, 1.0]), st.integers(1, 4), st.booleans(), st.integers(0, 6))
def test_updater_resumes_exactly(tau, period, delayed, stop):
    first, second = ((torch.zeros(()), torch.zeros(())) for _ in range(2))
    original, resumed = (TargetUpdater(*pair, tau=tau, period=period, delayed=delayed) for pair in (first, second))
    follow(original, *first, range(stop))
    second[0].copy_(first[0])
    resumed.load_state_dict(original.state_dict())
    assert follow(resumed, *second, range(9)) == follow(original, *first, range(9))


def test_updater_names_a_missing_stage():
    updater = TargetUpdater(nn.Linear(1, 1), nn.Linear(1, 1), tau=0.5, delayed=True)
    with pytest.raises(TillerError, match=r"stage\.bias, stage\.weight"):
        updater.load_state_dict({"calls": torch.tensor(1)})


def test_updater_follows_buffers_that_were_replaced():
    target, source = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    updater = TargetUpdater(target, source, tau=0.5)
    target.double()
    filled(source.double(), 3).running_mean = torch.tensor([5.0], dtype=torch.float64)
    updater()
    assert (target.weight.item(), target.running_mean.item()) == (2, 5)
