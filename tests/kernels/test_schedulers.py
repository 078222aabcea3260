"""However work is handed out, each tile is computed once, and in the same order of summation."""

import re

import numpy as np
import pytest

import bwgen
from bwgen import sim
from tests.support.exact import gemm, sample, spec_of
from tests.support.sweeps import sweep

# A tile that was computed twice, or not at all, shows in a tensor that is added to.
ADDING = spec_of(
    "in a: bf16[M, K]; in b: bf16[N, K]; inout d: f32[M, N]",
    "d[m, n] = d[m, n] + sum(k, a[m, k] * b[n, k])",
    dims="M = 520, N = 72, K = 64",
)


@pytest.mark.parametrize("seed", sweep(range(3), quick=[0]))
def test_under_dynamic_scheduling_nobody_leaves_while_a_slow_peer_can_address_it(machine, seed):
    schedule = machine.two_ctas(16) | {"cluster": (2, 2), "scheduler": "dynamic"}
    machine.exact(ADDING, schedule, seed=seed)


@pytest.mark.parametrize("steps", sweep([3, 17, 35], quick=[17]))
def test_many_parts_meet_in_groups(machine, steps):
    machine.exact(ADDING, {"tile": (64, 16, 16), "split_k": 35}, {"M": 8, "N": 24, "K": 16 * steps})


def test_each_tile_is_computed_once_though_launch_control_refuses_while_work_remains(blackwell):
    kernel = blackwell.build(ADDING, {"tile": (128, 16, 64), "scheduler": "dynamic"}, {"N": 40})
    launched = []
    for seed in range(6):
        inputs = {name: np.ones_like(value) for name, value in kernel.example_inputs().items()}
        report = kernel.simulation(**inputs).run(seed=seed, resident_clusters=2)
        assert (inputs["d"] == 65).all()
        assert report.clusters + report.steals == 15
        launched.append(report.clusters)
    assert max(launched) > 2 and min(launched) < 15


def test_a_cluster_claims_no_tile_before_the_earlier_kernel_is_done(blackwell):
    launch = blackwell.build(ADDING, {"tile": (128, 128, 64), "scheduler": "dynamic"}).simulation()
    assert not launch.run(seed=0).notes
    before, heading, after = launch.ptx.partition("// ---- schedule")
    eager = before + heading + after.replace("griddepcontrol.wait;", "", 1)
    assert [note.code for note in launch.run(eager, seed=0).notes] == ["early-claim"]


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
@pytest.mark.parametrize("seed", sweep(range(4), quick=[0, 1]))
def test_a_cluster_asks_for_a_tile_only_when_its_loader_has_started_on_the_one_before(arch, seed):
    kernel = bwgen.build(ADDING, arch, "sim", {"tile": (128, 16, 64), "scheduler": "dynamic"}, sms=2)
    report = kernel.simulation().run(seed=seed, trace=True)
    events = sorted(
        (e for (cta, _), own in report.events.items() if cta == 0 for e in own), key=lambda e: e.time
    )
    order = "".join(
        "s" if "work.wanted" in e.name else "a"
        for e in events
        if e.kind == "arrive" and e.name.startswith(("work.wanted", "work.full"))
    )
    assert re.fullmatch("(sa)+", order)


@pytest.mark.parametrize("scheduler", ["static", "dynamic", "stream_k"])
def test_one_kernel_is_right_under_either_cluster_shape(blackwell, scheduler):
    schedule = blackwell.two_ctas(16) | {
        "cluster": (4, 2),
        "fallback_cluster": (2, 1),
        "scheduler": scheduler,
    }
    for seed in range(2):
        blackwell.exact(ADDING, schedule, {"K": 136}, seed=seed, sms=16)


@pytest.mark.parametrize("scheduler", ["static", "dynamic", "stream_k"])
def test_max_sms_bounds_the_grid(machine, scheduler):
    schedule = {"tile": (128, 32, 64), "cluster": (1, 1), "scheduler": scheduler, "max_sms": 3}
    machine.exact(ADDING, schedule)
    if machine.device == "sim":
        assert machine.build(ADDING, schedule).simulation().options["grid"] == (3, 1, 1)


@pytest.mark.parametrize("name", ["fp8_blockwise", "fp8_rowwise"])
def test_a_band_taller_than_the_result_reads_no_scale_outside_its_tensor(machine, name):
    machine.exact(sample(name), {"tile": (128, 128, 128), "raster": 16}, {"M": 136, "N": 384, "K": 128})


def test_a_band_taller_than_the_result_reads_no_block_of_scales_outside_its_tensor(blackwell):
    blackwell.exact(
        sample("mxfp8"), blackwell.two_ctas(256, 128) | {"raster": 16}, {"M": 8, "N": 384, "K": 128}
    )


@pytest.mark.parametrize("schedule", [{"split_k": 4}, {"scheduler": "stream_k"}])
def test_parts_of_k_meet_in_f32_with_the_same_bits_on_every_run(machine, schedule):
    dims = {"M": 64, "N": 4096, "K": 14336} if machine.device == "gpu" else {"M": 64, "N": 24, "K": 1024}
    kernels = [
        machine.build(sample("linear_gelu"), {"tile": (64, 16, 64)} | schedule, dims, seed)
        for seed in range(3)
    ]
    inputs = kernels[0].example_inputs()
    runs = [np.stack(kernel(**inputs)).view(np.uint16) for kernel in kernels]
    assert all((run == runs[0]).all() for run in runs)
    assert kernels[0].check(**inputs).passed


# Five clusters, and a K so long that the spare ones are worth handing the tiles' endings to.
SPARING = {"tile": (64, 32, 64), "cluster": (1, 1), "scheduler": "stream_k", "max_sms": 5}
LONG = 64 * 40


@pytest.mark.parametrize("tiles", [3, 4, 9])
def test_under_stream_k_spare_clusters_do_the_endings_of_several_tiles(machine, tiles):
    machine.exact(ADDING, SPARING, {"M": 64 * tiles, "N": 32, "K": LONG})


@pytest.mark.parametrize(
    ("name", "dims"),
    [
        ("weight_grad", {"N": 192, "K": 32, "T": LONG}),
        ("residual_norm", {"M": 192, "N": 32, "K": LONG}),
        ("moe", {"M": 100, "N": 32, "K": LONG, "E": 2}),
    ],
)
def test_a_spare_cluster_shares_in_reductions_and_runs(machine, name, dims):
    assert machine.build(sample(name), SPARING, dims).check().passed


def test_a_spare_cluster_has_peers(machine):
    schedule = machine.two_ctas(16) | {"scheduler": "stream_k", "max_sms": 6}
    machine.exact(ADDING, schedule, {"M": 500, "N": 16, "K": LONG // 2})


def test_parts_of_k_are_rounded_once(machine):
    """The parts are 261, 257, 257 and 257. Rounded to bf16 one by one, they would come to 1024."""
    kernel = machine.build(
        gemm("bf16", d="bf16"), {"tile": (64, 16, 64), "split_k": 4}, {"M": 8, "N": 8, "K": 256}
    )
    a, b = (np.zeros_like(value) for value in kernel.example_inputs().values())
    a[:, ::64], a[:, 1::64], a[:, 2], b[...] = 256, 1, 4, 1
    assert (kernel(a, b) == 1032).all()


@pytest.mark.parametrize("name", ["moe", "nvfp4", "residual_norm"])
@pytest.mark.parametrize("schedule", [{"scheduler": "dynamic", "max_sms": 2}, {"split_k": 2}])
@pytest.mark.each_value
def test_no_warp_touches_global_memory_before_the_earlier_kernel_is_done(blackwell, name, schedule):
    """The simulator checks that in any kernel which has such a wait, as taking one out shows."""
    kernel = blackwell.build(sample(name), schedule, {"M": 40, "N": 64})
    launch, wait = kernel.simulation(), "griddepcontrol.wait;"
    launch.run(seed=0)
    before, *after = launch.ptx.split(wait)
    assert len(after) > 1
    with pytest.raises(sim.Fault, match="griddepcontrol"):
        kernel.simulation().run(ptx=before + wait.join(after), seed=0)
