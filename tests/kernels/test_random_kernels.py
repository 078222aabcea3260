"""Random specs, schedules and views give exactly the reference's results on small integers."""

import pytest

from bwgen.runtime.cuda.driver import find_gpu
from tests.support.random_cases import check_random_case
from tests.support.sweeps import sweep

ALL = 400
SMALL = {0, 1, 4, 6, 7, 8, 10, 11}


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
@pytest.mark.parametrize("seed", sweep(range(ALL), quick=SMALL))
def test_a_random_kernel_is_exact_in_the_simulator(seed, arch):
    check_random_case(seed, arch, "sim")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(ALL))
def test_the_same_kernel_is_exact_on_the_gpu(seed):
    check_random_case(seed, find_gpu().target.name, "gpu")
