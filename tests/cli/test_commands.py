import os
import subprocess
import sys

import pytest

import bwgen
from bwgen.cli import main
from bwgen.runtime.simulated import Simulation

SMALL = ["--dim", "M=24", "--dim", "N=40,K=32"]


@pytest.fixture
def command(capsysbinary, tmp_path, monkeypatch):
    """Runs `bwgen` in an empty folder, and gives its exit status, output and messages."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(arguments)
        out, err = capsysbinary.readouterr()
        return exit.value.code, out.decode("latin-1"), err.decode()

    return run


def test_compile_prints_the_ptx_of_the_python_api(command):
    assert command("compile", str(bwgen.sample("gemm"))) == (0, bwgen.compile(bwgen.sample("gemm")).ptx, "")

    expected = bwgen.compile(bwgen.sample("gemm"), "sm_90a", {"tile": (128, 128, 64)}, {"M": 4096}).ptx
    assert (
        command("compile", "gemm", "--arch", "sm_90a", "--set", "tile=128x128x64", "--dim", "M=4096")[1]
        == expected
    )


@pytest.mark.parametrize("form", ["ptx", "cuda", "cubin", "ir"])
def test_compile_writes_each_form_to_a_file(command, tmp_path, form):
    if form == "cubin":
        pytest.importorskip("cuda.bindings")
    expected = getattr(bwgen.compile(bwgen.sample("gemm")), form)

    assert command("compile", "gemm", "--emit", form, "-o", "a file") == (0, "", "")
    assert (tmp_path / "a file").read_bytes() == (expected if form == "cubin" else expected.encode())


def test_a_file_goes_before_the_sample_of_its_name(command, tmp_path):
    (tmp_path / "gemm").write_text(bwgen.sample("gemm").read_text().replace("kernel gemm", "kernel mine"))
    assert "mine" in command("compile", "gemm")[1]


def test_a_failed_compile_leaves_files_as_they_were(command, tmp_path):
    files = {"old.ptx": "old", "a.bwk": bwgen.sample("gemm").read_text()}
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    assert command("compile", "a.bwk", "--set", "stages=99", "-o", "old.ptx")[0] == 2
    assert command("compile", "a.bwk", "-o", "./a.bwk")[0] == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize("arguments", [("compile", "gemm", "-o"), ("explain", "gemm", *SMALL, "--html")])
def test_a_loop_of_links_is_neither_written_nor_read_and_stays(command, tmp_path, arguments):
    (tmp_path / "a").symlink_to("b")
    (tmp_path / "b").symlink_to("a")

    for path in ("a", "a/kernel"):
        status, _, err = command(*arguments, path)
        assert status == 2 and f"cannot write `{path}`" in err and "symbolic links" in err
    assert "symbolic links" in command(arguments[0], "a")[2]
    assert [path.is_symlink() for path in tmp_path.iterdir()] == [True, True]


def test_a_link_is_written_through_and_its_file_keeps_its_permissions(command, tmp_path):
    (tmp_path / "link").symlink_to("file")
    assert command("compile", "gemm", "-o", "link")[0] == 0
    (tmp_path / "file").chmod(0o600)
    assert command("compile", "swiglu", "-o", "link")[0] == 0

    assert (tmp_path / "link").is_symlink() and "swiglu" in (tmp_path / "file").read_text()
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["compile", "missing.bwk"], "cannot read `missing.bwk`"),
        (["compile", "."], "cannot read `.`"),
        (["compile", "gemm.bwk"], "did you mean `gemm`"),
        (["compile", "gem"], "`gemm`"),
        (["compile", "gemm", "--arch", "sm_90"], "sm_90a"),
        (["compile", "gemm", "--emit", "sass"], "sass"),
        (["compile", "gemm", "--set", "tile"], "tile"),
        (["compile", "gemm", "--set", "stags=3"], "stages"),
        (["compile", "gemm", "-o", "no/such/folder.ptx"], "cannot write"),
        (["compile", "gemm", "-o", "."], "cannot write"),
        (["run", "gemm", "--dim", "M"], "--dim M=4096"),
        (["run", "gemm", "--dim", "M=-1"], "cannot be -1"),
        (["run", "gemm", "--dim", "Q=1"], "no dim `Q`"),
        (["run", "gemm", "--dim", "M=2000000000,K=2000000000"], "memory"),
        (["run", "gemm", "--device", "tpu"], "tpu"),
        (["walk"], "walk"),
    ],
)
def test_bad_input_is_a_message_and_status_2(command, arguments, words):
    status, out, err = command(*arguments)
    assert (status, out) == (2, "") and words in err


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
def test_run_says_where_it_ran_and_that_the_result_is_right(command, arch):
    status, out, _ = command("run", "gemm", "--device", "sim", "--arch", arch, "--seed", "3", *SMALL)

    assert status == 0
    assert f"gemm (M = 24, N = 40, K = 32) ran for {arch} in the simulator\n960 elements match" in out


@pytest.mark.parametrize(("body", "words"), [("ret;", "960 of 960 elements are wrong"), ("trap;", "trap")])
def test_a_wrong_result_or_a_fault_is_status_1(command, monkeypatch, body, words):
    run = Simulation.run

    def broken(self, **options):
        return run(self, self.ptx[: self.ptx.index("\n{")] + f"\n{{ {body} }}", **options)

    monkeypatch.setattr(Simulation, "run", broken)
    status, out, err = command("run", "gemm", "--device", "sim", *SMALL)
    assert status == 1 and words in out + err


@pytest.mark.parametrize("form", ["ptx", "cuda"])
def test_compiling_to_text_imports_nothing_heavy(form):
    arguments = [sys.executable, "-X", "importtime", "-m", "bwgen", "compile", "gemm", "--emit", form]
    imports = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr.split()

    assert "jinja2" in imports and not {"numpy", "rich", "llvmlite", "cuda", "torch"} & set(imports)


def test_what_standard_output_cannot_encode_is_replaced():
    program = "import bwgen.cli as cli; cli.app.command('say')(lambda: print('3 \\xb5s')); cli.main(['say'])"
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True, env=ascii_only)
    assert done.stdout == b"3 ?s\n"


def test_grad_prints_both_specs_and_refuses_an_integer(command):
    forward, backward = bwgen.grad(bwgen.sample("moe"), "w")
    assert command("grad", "moe", "--wrt", "w") == (0, f"{forward}\n{backward}", "")
    status, _, messages = command("grad", "moe", "--wrt", "w,ends")
    assert status == 2 and "`ends` is i32" in messages
