"""Whole kernels that are written on the layer: they run, and every tool takes them as it takes a spec."""

import copy
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bwgen
from bwgen import tile
from bwgen.cli import main
from bwgen.measure.guards import Guarded
from bwgen.runtime.cuda.nvrtc import assemble
from tests.support.sweeps import sweep
from tests.tile.attention import attention

EXAMPLES = Path(__file__).parents[2] / "examples/tile"
NAMES = ["gemm", "two_products"]


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code, "".join(capsys.readouterr())


@pytest.mark.parametrize("name", NAMES)
def test_an_example_checks_its_own_result(name):
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / f"{name}.py", "--arch", "sm_100a"], text=True
    )
    assert re.fullmatch(r"ran for sm_100a .*\n[\d,]+ elements match the reference.*\n", output)


@pytest.mark.parametrize("path", [*EXAMPLES.glob("*.py"), Path(__file__).with_name("attention.py")], ids=str)
def test_an_example_uses_only_public_names(path):
    text = path.read_text(encoding="utf-8")
    assert set(re.findall(r"\btile\.(\w+)", text)) <= set(tile.__all__)
    assert not re.search(r"bwgen\.(ir|kernels|tile\.)|\w\._", text)


SIZES = [{"M": 1, "N": 8, "K": 8}, {"M": 0}, {"K": 0}, {"M": 2100, "N": 8, "K": 72}, {"N": 259, "K": 72}]


@pytest.mark.parametrize("dims", sweep([*SIZES, {"M": 2100, "N": 259, "K": 72}], quick=SIZES), ids=str)
def test_the_gemm_takes_any_size(machine, dims):
    machine.exact(example("gemm"), dims={"M": 130, "N": 72} | dims)


def test_the_gemm_takes_transposed_operands_with_no_change(machine):
    def transposed(name, array):
        return Guarded(array, [1, 0])

    compiled = machine.exact(example("gemm"), dims={"M": 136, "N": 264, "K": 72}, place=transposed)
    assert compiled.ptx != bwgen.compile(example("gemm"), machine.arch).ptx


@pytest.mark.parametrize("seed", range(3))
def test_two_products_are_right_in_any_order_of_events(machine, seed):
    kernel = bwgen.build(example("two_products"), machine.arch, machine.device, seed=seed, sms=1)
    assert kernel.check(**kernel.example_inputs(seed, M=260, I=392)).passed
    assert not (kernel.last_report and kernel.last_report.notes)


def test_attention_can_be_written_on_the_same_parts(machine):
    kernel = bwgen.build(attention, machine.arch, machine.device, sms=2)
    inputs = kernel.example_inputs(T=300)
    o, lse = kernel(**inputs)

    q, k, v = (inputs[name].astype(np.float64) for name in "qkv")
    scores = np.where(np.tri(300, dtype=bool), np.einsum("ihd,jhd->hij", q, k) / 8, -np.inf)
    expected_lse = np.logaddexp.reduce(scores, axis=2)
    expected = np.einsum("hij,jhd->ihd", np.exp(scores - expected_lse[..., None]), v)
    np.testing.assert_allclose(lse, expected_lse, atol=1e-4)
    np.testing.assert_allclose(o.astype(np.float64), expected, atol=2**-7 * abs(v).max())
    assert not (kernel.last_report and kernel.last_report.notes)


def test_hopper_waits_for_the_scores_and_lets_the_other_product_run_on():
    waits = re.findall(r"wgmma\.wait_group\S* (\d)", bwgen.compile(attention, "sm_90a").ptx)
    assert waits == ["0", "1", "0", "0"]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_103a"])
@pytest.mark.parametrize("name", [*NAMES, "attention"])
def test_it_assembles_with_no_spill_and_no_note(name, arch):
    pytest.importorskip("cuda.bindings")
    compiled = bwgen.compile(attention if name == "attention" else example(name), arch)
    assembled = assemble(compiled.kernel_source, compiled.target)
    assert (assembled.spill_bytes, assembled.notes) == (0, ())


def test_a_kernel_that_spills_says_so(caplog, monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("BWGEN_CACHE_DIR", str(tmp_path))

    @tile.kernel("kernel crowded { inout y: f32[1024, 96] }")
    def crowded(y):
        tile.set_grid(1)

        @tile.role(warps=32, holds=0)
        def scale():
            values = tile.load_registers(y.at(0, 0), tile.Layout.by_row(96).over_warps(32))
            tile.store(y.at(0, 0), values / tile.reduce(values, tile.COLUMNS))

    assert bwgen.compile(crowded).cubin
    assert re.search(r"`crowded` will be slower .* spills", caplog.text)


def test_barriers_and_buffers_have_their_names_in_the_ptx():
    ptx = bwgen.compile(example("gemm")).ptx
    assert "mbarrier.init.shared::cta.b64 [%operands_empty + 8]," in ptx
    assert "[%shared" not in ptx


def test_its_function_runs_again_only_for_a_call_that_it_would_treat_otherwise():
    kernel = bwgen.build(example("gemm"), "sm_90a", "sim")
    inputs = kernel.example_inputs(M=72, N=16, K=24)
    assert kernel.compiled_for(**inputs) is kernel.compiled
    assert kernel.compiled_for(**inputs | {"a": inputs["a"].T.copy().T}) is not kernel.compiled
    with pytest.raises(bwgen.ProgramError, match=r"`a` cannot reach `a` by TMA(.|\n)*gemm\.py:"):
        kernel(**kernel.example_inputs(K=7))


def test_it_is_pickled_by_its_name():
    kernel = bwgen.build(attention, "sm_90a", "sim")
    assert pickle.loads(pickle.dumps(kernel)).compiled.ptx == copy.deepcopy(kernel).compiled.ptx
    assert pickle.loads(pickle.dumps(kernel.compiled)).ptx == kernel.compiled.ptx


def test_the_command_line_takes_a_python_file(capsys):
    path = EXAMPLES / "gemm.py"
    assert command(capsys, "compile", f"{path}:gemm") == (0, bwgen.compile(example("gemm")).ptx)
    assert "bwk_tile_gemm_launch" in command(capsys, "compile", path, "--emit", "cuda")[1]
    assert "match the reference" in command(capsys, "run", path, "--device", "sim", "--dim", "M=8,N=8")[1]
    status, output = command(capsys, "run", Path(__file__).with_name("attention.py"), "--device", "sim")
    assert status == 0 and "no equations" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "{}:gem"], "did you mean `gemm`?"),
        (["compile", "{}", "--set", "stages=2"], "has no schedule"),
        (["compile", "{}", "-o", "{}"], "is the spec itself"),
        (["compile", "{}x.py"], "there is no file"),
    ],
)
def test_the_command_line_refuses_what_it_cannot_do(capsys, tmp_path, arguments, message):
    path, text = tmp_path / "mine.py", (EXAMPLES / "gemm.py").read_text(encoding="utf-8")
    path.write_text(text, encoding="utf-8")
    status, output = command(capsys, *(argument.format(path) for argument in arguments))
    assert status == 2 and message in output and path.read_text(encoding="utf-8") == text


def test_a_users_names_stay_text_in_the_ptx_and_in_the_c():
    @tile.kernel("kernel named { out y: i32[1] }")
    def named(y):
        tile.set_grid(1)
        tile.allocate('1 )ptx";\n', tile.Buffer("%d", tile.SharedLayout.of(tile.F32, 8, 8)))

        def größe():
            """Ends )ptx" here */ \\"""
            tile.comment('one\ntrap; )ptx"')
            for i in tile.loop(3, name="7 up!"):
                with tile.when(i == 2, "a\nb"):
                    y[0] = tile.named(
                        "%x y", tile.variable(tile.variable(tile.variable(i, "r1"), "tid"), "t1") + 5
                    )

        tile.role()(größe)

    kernel = bwgen.build(named, device="sim")
    assert kernel(y=np.zeros(1, np.int32)) == 7
    pytest.importorskip("cuda.bindings")
    assert assemble(kernel.compiled.kernel_source, kernel.compiled.target).notes == ()
