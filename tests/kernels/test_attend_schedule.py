"""The launcher's schedules for attend_wide.cu. tests/ops/test_attend_wide.py runs each kind on a GPU."""

import pytest

from dsa_runtime.kernels.hopper.attend_schedule import CLUSTERS_AT_ONCE, fastest


@pytest.mark.parametrize("sms", [1, 8, 114, 132])
@pytest.mark.parametrize("tiles", [1, 2, 15, 32, 33])
def test_the_blocks_run_at_once_and_each_has_work_and_together_they_take_all(sms, tiles):
    for jobs in [*range(1, 300), 4096, 8232]:
        schedule = fastest(jobs, tiles, sms, 16)
        assert schedule.blocks <= sms
        assert schedule.cluster == 1 or jobs <= CLUSTERS_AT_ONCE[schedule.cluster]
        whole_jobs = jobs - schedule.split_jobs
        assert (schedule.waves - 1) * schedule.blocks < whole_jobs <= schedule.waves * schedule.blocks

        parts = range(schedule.split_jobs * schedule.parts)
        stretches = {(part // schedule.block_parts, part // schedule.parts) for part in parts}  # by block and job
        busy = {block for block, _ in stretches}
        assert busy <= set(range(schedule.blocks))
        assert schedule.blocks <= max(whole_jobs, len(busy))
        if schedule.cluster == 1:
            numbers = {block + job for block, job in stretches}
            assert len(numbers) == len(stretches) and numbers <= set(range(schedule.partials))


@pytest.mark.parametrize("jobs", [67, 80, 96, 140, 4096])
def test_a_wave_that_would_leave_many_multiprocessors_idle_is_spread(jobs):
    assert fastest(jobs, 32, 132, 16).split_jobs == jobs % 132


def test_no_cluster_is_larger_than_the_card_allows():
    assert [fastest(2, 32, 132, largest).cluster for largest in (8, 16)] == [8, 16]
