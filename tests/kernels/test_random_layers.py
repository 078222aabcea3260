"""Random specs from the whole grammar compile, and pass the judge."""

import random

import pytest

from tests.support.exact import dense
from tests.support.random_cases import random_views
from tests.support.random_layers import random_layer
from tests.support.sweeps import sweep


def views(seed):
    return random_views(random.Random(seed)) if seed % 3 == 2 else dense


@pytest.mark.parametrize("seed", sweep(range(400), quick=range(8)))
def test_a_random_layer_passes_the_judge(machine, seed):
    layer = random_layer(seed, machine.arch)
    print(layer.text, layer.schedule)
    machine.judged(layer.text, layer.schedule, seed=seed, place=views(seed))
