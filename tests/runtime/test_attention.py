"""Attention through each way of keeping and launching a kernel."""

import ctypes
import pickle
import shutil
import struct

import pytest

import bwgen
from bwgen import tuned
from bwgen.isa.targets import SM_90A
from bwgen.reference.judge import judge
from bwgen.runtime.cuda.driver import find_gpu
from tests.runtime.mock_driver import FIRST_CONTEXT
from tests.runtime.test_export import nvcc
from tests.support.specs import ATTENTION

PAGED = bwgen.sample("paged")
DECODE = {"B": 1, "H": 2, "G": 1, "T": 512, "Pages": 32, "D": 16}  # whose keys are cut into parts


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "paged")) for name in ATTENTION]
)
def test_a_pickle_has_the_same_plans(name, arch):
    compiled = bwgen.compile(bwgen.sample(name), arch)
    twin = pickle.loads(pickle.dumps(compiled))
    assert (twin.family, twin.schedule) == ("attention", compiled.schedule)
    assert twin.built.summary(*twin.plan.describe()) == compiled.built.summary(*compiled.plan.describe())


def test_a_bound_launch_of_a_pickled_kernel_is_captured_and_replays_on_new_lengths(machine):
    gpu = machine()
    gpu.thread.contexts.append(FIRST_CONTEXT)
    kernel = pickle.loads(pickle.dumps(bwgen.build(PAGED, dims=DECODE)))
    inputs = kernel.example_inputs()
    arrays = {name: gpu.cupy.array(value) for name, value in inputs.items()}
    gpu.cupy.stream = stream = gpu.stream()

    launch = kernel.bind(**arrays)
    gpu.begin_capture(stream)
    o = launch()
    graph = gpu.end_capture(stream)
    arrays["length"].memory[...] = inputs["length"][...] = 37
    gpu.replay(graph)

    assert [each.family for each in kernel.compiled.passes] == ["attention", "rows"]
    assert judge(kernel.spec, kernel.dims, inputs, {"o": o.memory})


def test_a_stored_schedule_serves_attention_unless_it_has_a_products_keys(
    machine, monkeypatch, tmp_path, caplog
):
    def raster_after_storing(keys):
        tuned.store(part.spec, SM_90A, "Mock", kernel.call_for(**inputs), keys)
        return bwgen.build(kernel.spec).compiled_for(**inputs).plan.schedule.raster

    machine(executes=False)
    monkeypatch.setenv("BWGEN_CACHE_DIR", str(tmp_path))
    kernel = bwgen.build(bwgen.sample("attention"), dims={"D": 16})
    inputs, (part,) = kernel.example_inputs(), kernel.compiled.passes

    assert raster_after_storing({"raster": 3}) == 3 and not caplog.messages
    assert raster_after_storing({"raster": 3, "swap": 1}) != 3 and "no `swap`" in caplog.text


def test_a_key_that_attention_lacks_is_refused_at_its_place():
    text = bwgen.sample("attention").read_text().rstrip().removesuffix("}") + "schedule { swap = 1 }\n}"
    with pytest.raises(bwgen.ScheduleError, match=r"(?s)takes no `swap`.*swap = 1 }\n.*\^\^\^\^"):
        bwgen.compile(text)


@pytest.mark.gpu
@pytest.mark.parametrize("bound", [False, True])
def test_on_a_gpu_a_graph_replays_decode_as_the_cache_grows(bound):
    torch = pytest.importorskip("torch")
    from bwgen.measure.tensors import uploaded

    kernel, graph = bwgen.build(PAGED), torch.cuda.CUDAGraph()
    inputs = uploaded(kernel.example_inputs(), "cuda")
    launch = kernel.bind(**inputs) if bound else lambda: kernel(**inputs)
    with torch.cuda.graph(graph):
        o = launch()
    for length in (1, 130, 512):
        inputs["length"].fill_(length)
        graph.replay()
        assert torch.equal(o, kernel(**inputs))


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_on_a_gpu_exported_attention_runs_at_other_lengths(tmp_path):
    torch = pytest.importorskip("torch")
    compiled = bwgen.compile(bwgen.sample("attention"), find_gpu().target.name)
    nvcc(tmp_path, compiled, "-shared", "-Xcompiler=-fPIC", "-o", "attention.so")
    launch = ctypes.CDLL(tmp_path / "attention.so").bwk_attention_launch
    launch.restype = ctypes.c_char_p
    for length in (200, 1111):
        q, k, v = (torch.randn(2, heads, length, 128, device="cuda").bfloat16() for heads in (4, 2, 2))
        o, lse = torch.full_like(q, torch.nan), torch.empty(2, 4, length, device="cuda")
        pointers = [word for array in (q, k, v, o, lse) for word in (array.data_ptr(), 0)]
        assert launch(struct.pack("6q12P", 2, 4, 2, length, length, 128, *pointers, 0, 0), None) is None
        expected = torch.nn.functional.scaled_dot_product_attention(
            q.float(), k.float(), v.float(), is_causal=True, enable_gqa=True
        )
        assert (o - expected).abs().max() < 0.02
