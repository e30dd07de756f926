"""The widths that DSpark's policy chooses, on made-up machines whose rows are dear."""

import pytest

from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.scheduler.output import DraftForecast, SchedulerOutput, StepOutput
from dsa_runtime.speculation.dspark.policy import FULL_ROUNDS, LATE_ROUNDS, ConfidencePolicy

SPECULATIVE = SpeculativeConfig("dspark", depth=7, rows=8, block=7, widths=(2, 4, 8), calibration_s=60.0)
SURVIVAL = [0.5**ahead for ahead in range(1, 8)]


def seconds(requests, context, width):
    return 1e-3 * width


def calibrated():
    policy = ConfidencePolicy(SPECULATIVE, [1], [2048])
    policy.calibrate(seconds)
    return policy


def widths_of(policy, late_by_round, groups=1):
    widths = []
    for was_late in late_by_round:
        width = policy.choose_width(1, 100)
        forecast = DraftForecast([SURVIVAL], [width], seconds(1, 100, width), was_late)
        output = StepOutput(decoded=[], first_tokens=[], prompt_logprobs=[], forecast=forecast)
        for _ in range(groups):
            policy.observe(SchedulerOutput(decode=[1], max_seq_len=100, width=width), output, [True])
        widths.append(width)
    return widths


def test_a_host_that_is_slower_than_the_device_gets_full_windows_without_the_budget():
    policy = calibrated()
    widths_of(policy, [True] * LATE_ROUNDS)
    policy.budget.choose = policy.budget.observe = None
    assert widths_of(policy, [True] * 500) == [8] * 500
    assert sum(policy.report()["rounds_by_rows"]) == LATE_ROUNDS + 500


@pytest.mark.parametrize("groups", [1, 8])
def test_a_pause_of_the_host_changes_nothing(groups):
    assert widths_of(calibrated(), [True, True, False] * 10, groups) == [8] + [2] * 29


def test_the_budget_returns_once_the_host_keeps_up():
    policy = calibrated()
    widths_of(policy, [True] * 10)
    assert widths_of(policy, [False] * (FULL_ROUNDS + 5)) == [8] * FULL_ROUNDS + [2] * 5
