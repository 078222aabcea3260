"""PTX from compilers in use on real GPUs. Right answers show that the simulator reads it as a GPU does."""

import re

import numpy as np
import pytest

from bwgen import sim
from tests.witnesses import from_cute, from_cutlass, from_deep_gemm, from_triton
from tests.witnesses.cache import generated

pytestmark = pytest.mark.witness

SOURCES = {"cutlass": from_cutlass, "cute": from_cute, "deep_gemm": from_deep_gemm, "triton": from_triton}
WITNESSES = {
    f"{source}_{name}": witness
    for source, module in SOURCES.items()
    for name, witness in module.WITNESSES.items()
}


def with_waits(ptx):
    """For the loads of scores, and for the loads and stores of a row's two statistics."""
    unawaited = r"tcgen05\.(?=ld\S*\.x(?:2|32)\.|st\S*\.x2\.)(ld|st)[^;]*;"
    return re.sub(unawaited, r"\g<0> tcgen05.wait::\1.sync.aligned;", ptx)


def with_last_barrier(ptx):
    """Tensor memory is freed when the other warps have reached their end."""
    return re.sub(r"tcgen05\.dealloc|\bret;", r"barrier.sync 15; \g<0>", ptx)


def with_released_barriers(ptx):
    return ptx.replace("barrier.cluster.arrive.relaxed", "barrier.cluster.arrive")


# Kernels that race by the PTX ISA (docs/evidence.md): what each of their races says, and what mends them.
RACY = {
    "cutlass_attention": ("it takes tcgen05.wait::", with_waits),
    "cutlass_attention_fp8": ("it takes tcgen05.wait::", with_waits),
    "cutlass_attention_backward": ("the tcgen05.dealloc by", with_last_barrier),
    "deep_gemm_bf16_pair": ("only relaxed synchronisation follows", with_released_barriers),
}


def argument(param, buffers):
    match param:
        case {"pointer": name}:
            return buffers[name]
        case {"map": {"buffer": name, **encoding}}:
            return sim.TensorMap(buffers[name], **encoding)
        case {"bytes": data, "fields": fields}:
            placed = {int(offset): argument(field, buffers) for offset, field in fields.items()}
            return sim.Struct(bytes.fromhex(data), placed)
    [(dtype, number)] = param.items()
    return np.dtype(dtype).type(number)


def right_run(name, seed, edit=str, **options):
    """The report of a launch whose answer has been found right."""
    ptx, launch = generated(name, WITNESSES[name])
    buffers, answers = WITNESSES[name].problem.draw(np.random.default_rng(seed), launch["layouts"])
    arguments = [argument(param, buffers) for param in launch["params"]]
    shape = {key: tuple(launch[key]) for key in ("grid", "block", "cluster")}
    shape["fallback_cluster"] = getattr(WITNESSES[name], "fallback", None)

    report = sim.launch(
        edit(ptx), arguments, **shape, shared_bytes=launch["shared_bytes"], seed=seed, **options
    )

    for buffer, (expected, tolerance) in answers.items():
        wrong = ~(np.abs(buffers[buffer].astype(float) - expected) <= tolerance)
        assert not wrong.any(), f"seed {seed}: {wrong.sum()} of {buffer} wrong, from {np.argwhere(wrong)[0]}"
    return report


@pytest.mark.parametrize("name", [name for name in WITNESSES if name not in RACY])
def test_another_compilers_kernel_gives_the_right_answer_with_no_fault(name):
    for seed in range(3):
        right_run(name, seed)


@pytest.mark.parametrize("name", RACY)
def test_a_kernel_that_races_gives_the_right_answer_and_has_no_fault_once_that_race_is_mended(name):
    cause, mend = RACY[name]
    races = right_run(name, 0, keep_going=True).faults
    assert races and [str(race) for race in races if cause not in str(race)] == []
    for seed in range(3):
        right_run(name, seed, mend)


def test_cutlass_is_right_when_clusters_steal_work_and_when_they_are_refused():
    reports = [right_run("cutlass_int8_pair_m128", seed) for seed in range(20)]
    assert any(report.steals for report in reports)
    assert any(report.refusals for report in reports)


def test_cutlass_is_right_when_clusters_of_both_shapes_share_the_work():
    """Its tiles make four preferred clusters, or eight of the fallback's."""
    reports = [right_run("cutlass_nvfp4_fallback", seed) for seed in range(3, 7)]
    assert any(report.steals and 4 < report.clusters + report.steals < 8 for report in reports)


@pytest.mark.parametrize("name", ["deep_gemm_bf16", "deep_gemm_bf16_pair"])
def test_the_tcgen05_fences_that_the_simulator_asks_for_are_those_that_deep_gemm_has(name):
    def remarks(dropped="no statement"):
        report = right_run(name, 0, lambda ptx: ptx.replace(f"{dropped};", ""), keep_going=True)
        return "".join(note.message for note in report.notes if note.code == "tcgen05-fence")

    assert not remarks()
    for fence in ("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync"):
        assert fence in remarks(fence)
