"""The search, on every placing of a fault. Real ranks meet it in test_collective.py."""

import itertools
import random
import time

import pytest

from podgate.preflight.checks import collective
from podgate.preflight.expected import Expected, Platform
from podgate.preflight.groups import narrowing
from podgate.preflight.groups.trials import Trial
from podgate.preflight.jobs import Answer, End
from tests.preflight.support import found
from tests.preflight.test_torch import seeing


def searched(count, fails, end=End.HUNG, seconds=1000):
    def run(groups, deadline, env):
        good = Answer(End.ANSWERED, {"wrong": []})
        answers = [Answer(end) if fails(set(group), env) else good for group in groups]
        return [
            Trial(tuple(group), (answer,) * len(group)) for group, answer in zip(groups, answers, strict=True)
        ]

    return narrowing.search(run, count, True, time.monotonic() + seconds)


def judged(count, search, end=End.HUNG, error=""):
    whole = Trial(tuple(range(count)), (Answer(end, error=error, stage="all_reduce"),) * count)
    return collective.judge(collective.Facts(seeing(count), whole, search), Expected(Platform.ROCM))


@pytest.mark.parametrize("count", range(3, 10))
def test_the_rounds_hold_every_pair_once_and_no_device_twice(count):
    rounds = list(narrowing.rounds(count))
    assert sorted(pair for each in rounds for pair in each) == list(itertools.combinations(range(count), 2))
    assert all(len(set(itertools.chain(*each))) == 2 * len(each) for each in rounds)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 8])
def test_any_one_bad_gpu_is_found(count):
    for bad in range(count):
        search = searched(count, lambda group, env, bad=bad: bad in group)
        assert (search.devices, search.pairs) == ([bad], [])
        assert f"At fault: GPU {bad} (0000:{bad:02x}:00.0);" in judged(count, search).summary


@pytest.mark.parametrize("count", [3, 4, 5, 8])
def test_any_one_bad_pair_is_found(count):
    for bad in itertools.combinations(range(count), 2):
        search = searched(count, lambda group, env, bad=bad: group >= set(bad))
        assert (search.devices, search.pairs) == ([], [bad])


@pytest.mark.parametrize("count", [2, 8])
def test_a_hang_that_goes_away_without_peer_to_peer_points_at_acs(count):
    result = judged(count, searched(count, lambda group, env: len(group) > 1 and not env))
    assert found(result) == [("p2p", "fail", "node")]
    assert "ACS" in result.remedy
    assert judged(count, searched(count, lambda group, env: len(group) > 1)).blame == "unknown"


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize(
    ("error", "blame"),
    [("HIP failure: 'invalid device pointer'", "unknown"), ("uncorrectable ECC error encountered", "node")],
)
def test_a_refused_peer_to_peer_call_drains_no_node_unless_its_text_says_so(count, error, blame):
    search = searched(count, lambda group, env: len(group) > 1 and not env, End.RAISED)
    result = judged(count, search, End.RAISED, error)
    assert found(result) == [("p2p", "fail", blame)]
    assert "With NCCL_P2P_DISABLE=1 it passes" in result.summary


@pytest.mark.parametrize("count", [2, 8])
def test_a_fault_that_does_not_come_back_blames_no_node(count):
    assert judged(count, searched(count, lambda group, env: False)).blame == "unknown"


def test_a_fault_that_strikes_at_random_blames_no_node():
    chance = random.Random(17)
    blames = [
        judged(8, searched(8, lambda group, env: chance.random() < 3 / 40, End.RAISED)).blame
        for _ in range(200)
    ]
    assert set(blames) == {"unknown"}


def test_with_no_time_left_nothing_is_tried():
    assert searched(8, lambda group, env: True, seconds=1).trials == ()
