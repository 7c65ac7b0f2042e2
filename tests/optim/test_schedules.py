import pytest
import torch

from tiller.core.errors import TillerError
from tiller.optim import Scheduler, cosine_decay, linear_decay, warmup


def two_groups():
    groups = [{"params": [torch.zeros(1)], "lr": lr} for lr in (1.0, torch.tensor(8.0))]
    return torch.optim.SGD(groups)


def rates(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def test_factors():
    assert [warmup(step, 4) for step in (0, 1, 3, 99)] == [0.25, 0.5, 1, 1]
    assert warmup(0, 0) == 1
    assert [linear_decay(step, 8) for step in (0, 2, 8, 9)] == [1, 0.75, 0, 0]
    assert [linear_decay(step, 8, 0.5) for step in (2, 4, 6)] == [0.75, 0.5, 0.5]
    assert [cosine_decay(step, 6) for step in (0, 2, 3, 6, 12)] == pytest.approx([1, 0.75, 0.5, 0, 0])
    assert [cosine_decay(step, 6, 0.2) for step in (0, 3, 9)] == pytest.approx([1, 0.6, 0.2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: warmup(0, -1), "warmup_steps"),
        (lambda: linear_decay(0, 0), "total_steps"),
        (lambda: cosine_decay(0, 5, 1.5), "floor"),
        (lambda: Scheduler(two_groups(), [float]), "1 factors for 2"),
    ],
)
def test_bad_settings_are_refused(call, message):
    with pytest.raises(TillerError, match=message):
        call()


def test_each_group_keeps_its_base_rate_even_under_a_second_scheduler():
    optimizer = two_groups()
    tensor_rate = optimizer.param_groups[1]["lr"]
    scheduler = Scheduler(optimizer, lambda step: warmup(step, 4))
    assert rates(optimizer) == [0.25, 2]
    scheduler.step()
    assert rates(optimizer) == [0.5, 4]
    Scheduler(optimizer, lambda step: 1.0)
    assert rates(optimizer) == [1, 8]
    assert optimizer.param_groups[1]["lr"] is tensor_rate


def test_loading_the_counter_sets_the_rates():
    factors = [lambda step: warmup(step, 4), lambda step: linear_decay(step, 4)]
    first, second = Scheduler(two_groups(), factors), Scheduler(two_groups(), factors)
    first.step()
    second.load_state_dict(first.state_dict())
    assert rates(second.optimizer) == [0.5, 6]
