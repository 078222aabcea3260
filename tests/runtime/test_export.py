import ctypes
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

import bwgen
from bwgen.runtime.cuda.driver import find_gpu
from bwgen.runtime.samples import samples
from tests.runtime.chains import CHAIN, chain_inputs, chain_of, cut_by_hand  # noqa: F401
from tests.runtime.samples import SCALED

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def nvcc(folder, compiled, *arguments):
    """Runs the command that the file's own first comment gives."""
    (folder / "kernel.cu").write_text(compiled.cuda)
    command = next(line for line in compiled.cuda.splitlines() if "nvcc " in line).split()[1:4]
    done = subprocess.run([*command, "kernel.cu", *arguments], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def program(folder, compiled):
    source = Path(__file__).with_name("main.c").read_text()
    (folder / "main.c").write_text(source.replace("KERNEL_", f"{compiled.launch.entry}_"))
    nvcc(folder, compiled, "main.c", "-o", "main")
    return folder / "main"


def test_an_export_links_with_a_c_program_by_nvcc_alone(tmp_path):
    assert program(tmp_path, bwgen.compile(SCALED)).exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", samples())
def test_every_sample_exports_a_file_that_builds_without_a_warning(tmp_path, name):
    nvcc(tmp_path, bwgen.compile(bwgen.sample(name)), "-c")


@pytest.mark.exhaustive
def test_an_export_loops_over_chunks(tmp_path):
    backward = bwgen.grad(bwgen.sample("cross_entropy"))[1]
    compiled = bwgen.compile(backward, dims={"M": 8192, "V": 128256, "K": 2048})
    assert compiled.cuda.count(" = chunk;") == 3
    nvcc(tmp_path, compiled, "-c")


@pytest.mark.exhaustive
def test_names_that_c_uses_are_safe_in_an_export(tmp_path):
    text = """kernel main {
      dim EOF = 64, NULL = 64, linux = 64
      in int: f16[EOF, linux]; in args: f16[NULL, linux]; in errno: f32; out stream: f32[EOF, NULL]
      stream[m, n] = errno * sum(k, int[m, k] * args[n, k])
    }"""
    nvcc(tmp_path, bwgen.compile(text), "-c")


def test_passes_and_temporaries_may_have_the_names_that_an_export_uses(tmp_path):
    text = """kernel names {
      dim M = 64, K = 64
      in x: bf16[M, K]; in w: bf16[K, K]; out launch: bf16[M, K]
      let bytes[m, k] = tanh(x[m, k] + max(c, x[m, c]))
      launch[m, n] = sum(k, bytes[m, k] * w[n, k])
    }"""
    compiled = bwgen.compile(text)
    assert [each.name for each in compiled.passes] == ["bytes", "launch"]
    nvcc(tmp_path, compiled, "-c")


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", [None, {"split_k": 2, "cluster": (2, 1)}])
def test_an_export_runs_from_c_and_checks_what_its_plan_assumed(tmp_path, schedule):
    compiled = bwgen.compile(SCALED, find_gpu().target.name, schedule, {"M": 200, "N": 136, "K": 1000})
    done = subprocess.run([program(tmp_path, compiled)], capture_output=True, text=True, timeout=60)
    assert done.stdout.startswith("right; a misaligned b gives: this kernel requires")


@pytest.mark.gpu
@pytest.mark.usefixtures("cut_by_hand")
def test_one_exported_function_launches_every_pass_at_any_size(tmp_path):
    torch = pytest.importorskip("torch")
    compiled = bwgen.compile(CHAIN, find_gpu().target.name, {"split_k": 2}, {"N": 136})
    nvcc(tmp_path, compiled, "-shared", "-Xcompiler=-fPIC", "-o", "chain.so")
    launch = ctypes.CDLL(tmp_path / "chain.so").bwk_chain_launch
    launch.restype = ctypes.c_char_p
    for m, n in [(24, 136), (300, 520), (5, 0)]:
        inputs, y = chain_inputs(m, n), torch.full((m, 72), torch.nan, device="cuda")
        x, up, down = (torch.from_numpy(array).cuda() for array in inputs)
        pointers = [word for array in (x, up, down) for word in (array.data_ptr(), 0)]
        arguments = struct.pack("3q6Pf4P", m, n, 72, *pointers, 2.0, y.data_ptr(), 0, 0, 0)
        assert launch(arguments, None) is None
        expected = chain_of(*inputs, 2.0)
        assert abs(y.cpu().numpy() - expected).max() <= abs(expected).max() / 500
