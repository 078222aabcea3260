"""The import paths of earlier versions."""

import subprocess
import sys
from importlib import import_module

import pytest

from bwgen.compat.imports import MOVED


def run(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def found(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"bwgen.{module}"), name)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("spec.Spec", "lang.Spec"),
        ("spec.load", "lang.load"),
        ("spec.parse_setting", "lang.parse_setting"),
        ("spec.terms.extent", "signature.extent"),
        ("spec.limits.LARGEST_I32", "signature.LARGEST_I32"),
        ("spec.problem.Axis", "fuse.problem.Axis"),
        ("spec.problem.Tensor", "signature.Tensor"),
        ("spec.problem.Setting", "lang.Setting"),
        ("spec.judge.Verdict", "reference.judge.Verdict"),
        ("spec.examples.example_inputs", "reference.examples.example_inputs"),
        ("plan.call.Call", "signature.Call"),
        ("plan.call.Layout", "signature.MemoryLayout"),
        ("plan.launch.Launch", "ir.launch.Launch"),
        ("runtime.kernel.Kernel", "jit.Kernel"),
        ("runtime.kernel.build", "jit.build"),
        ("runtime.tuned.lookup", "tuned.lookup"),
        ("runtime.nvrtc.assemble", "runtime.cuda.nvrtc.assemble"),
        ("runtime.driver.find_gpu", "runtime.cuda.driver.find_gpu"),
        ("errors.Source", "source.Source"),
    ],
)
def test_an_old_path_gives_todays_object(old, new):
    assert found(old) is found(new)


def test_every_old_module_imports_and_no_other():
    assert all(import_module(f"bwgen.{old}").__name__.startswith("bwgen.") for old in MOVED)
    with pytest.raises(ModuleNotFoundError):
        import_module("bwgen.spec.never")


def test_a_program_of_the_first_release_runs_in_a_new_process():
    script = """
from bwgen.runtime import tuned
from bwgen.runtime.samples import samples
from bwgen.spec import terms
import bwgen.runtime.kernel
spec = bwgen.spec.load(samples()["gemm"])
print(terms.extent(spec.tensors[0].shape[1], spec.dims), bwgen.runtime.kernel.build is bwgen.build)
print(tuned is sys.modules["bwgen.tuned"])
"""
    assert run("import sys" + script) == ["256", "True", "True"]


def test_a_folder_that_holds_only_old_bytecode_hides_no_old_module(tmp_path):
    (tmp_path / "spec" / "__pycache__").mkdir(parents=True)
    script = (
        "import sys, bwgen; bwgen.__path__.append(sys.argv[1]); import bwgen.spec; print(bwgen.spec.Spec)"
    )
    assert run(script, tmp_path) == ["<class", "'bwgen.lang.Spec'>"]


def test_importing_bwgen_loads_no_module_that_has_moved():
    loaded = run("import sys, bwgen; print(*(name for name in sys.modules if name.startswith('bwgen.')))")
    assert {name.split(".")[1] for name in loaded} == {"compat", "diagnostics", "errors", "source"}
