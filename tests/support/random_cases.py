"""A seed's spec, schedule and views. The same seed is the same case in the simulator and on a GPU."""

import random

from bwgen.compiler import find_target
from bwgen.errors import ScheduleError
from bwgen.fuse import problem_of
from bwgen.kernels.gemm.heuristics import stage_depth
from bwgen.kernels.gemm.mma_config import choose_mma
from bwgen.lang import load
from bwgen.measure.guards import Guarded
from tests.support.exact import assert_exact
from tests.support.random_specs import FAMILIES, FEATURES, random_spec


def random_schedule(rng, spec, arch):
    """Keys drawn without regard to what fits. Where they are refused, the error's own fix is applied."""
    blackwell, problem = arch != "sm_90a", problem_of(load(spec))
    depth = stage_depth(choose_mma(problem, find_target(arch)))
    group = rng.choice([1, 2]) if blackwell else 1
    height = rng.choice([64, 128, 128]) * group if blackwell else rng.choice([64, 64, 128, 128, 192, 256])
    width = rng.choice(
        [64, 128, 256, 8 * rng.randint(1, 32), 16 * rng.randint(1, 8), 32 * rng.randint(1, 16)]
    )
    cluster = rng.choice([(1, 1), (1, 1), (2, 1), (1, 2), (2, 2), (1, 3), (4, 1)])
    schedule = {
        "tile": (height, width, rng.choice([depth, depth, depth // 2, depth // 4, 2 * depth])),
        "cta_group": group,
        "cluster": (cluster[0] * group, cluster[1]),
        "scheduler": rng.choice(["static", "dynamic", "stream_k"]),
    }
    optional = {
        "stages": [1, 2, 3],
        "accumulators": [1, 2, 3 if blackwell else 2],
        "swizzle": [32, 64],
        "split_k": [1, 2, 3, 5],
        "raster": [1, 2, 3, 16],
        "a_source": ["smem", "tmem" if blackwell else "registers"],
        "max_sms": [4, 6],
        "promote_every": [1, 2],
        "swap": [1],
        "slice": [8, 16, 32],
        "l2_hint": ["none"],
        "fallback_cluster": [(group, 1)] if blackwell else ["auto"],
        "edge": ["cut" if blackwell else "fill"],
    }
    schedule |= {key: rng.choice(values) for key, values in optional.items() if rng.random() < 0.3}
    return schedule


def random_views(rng):
    def place(name, array):
        own = random.Random(f"{salt} {name}")
        order = list(range(array.ndim))
        if own.random() < 0.25:
            own.shuffle(order)
        line = array.shape[order[-1]] if order else 0
        to_aligned = -line % (16 // min(array.itemsize, 16))
        padding = own.choice([to_aligned, to_aligned, to_aligned, to_aligned + 16, 0, 1, 2])
        return Guarded(array, order, padding, shift=own.choice([0] * 9 + [1, 2]))

    salt = rng.random()
    return place


def check_random_case(seed, arch, device, features=FEATURES, families=FAMILIES):
    rng = random.Random(seed)
    spec = random_spec(rng, arch, True, features=features, families=families)
    schedule, place = random_schedule(rng, spec, arch), random_views(rng)
    print(spec, schedule, sep="\n")
    for _ in range(3):  # the example sizes are planned for first, and then the call's own layouts
        try:
            return assert_exact(spec, arch, schedule, device=device, place=place, seed=seed)
        except ScheduleError as error:
            schedule = schedule | dict(error.suggestions[0])
    raise AssertionError(f"a suggested fix was refused: {schedule}")
