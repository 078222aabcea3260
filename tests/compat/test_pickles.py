"""Pickles that earlier versions wrote with `write_pickles.py`, in a folder for each commit."""

import lzma
import pickle
import subprocess
import sys
from importlib import import_module
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder
from pathlib import Path
from types import SimpleNamespace

import pytest

import bwgen
from bwgen.compat.imports import OldModules, Relic
from bwgen.isa.targets import SM_90A
from bwgen.lang import load, load_interface
from tests.compat.write_pickles import KERNELS, SCHEDULE

VERSIONS = ("6c8679d", "d9e846c")
HERE = Path(__file__).parent


def stored(version, group):
    return pickle.loads(lzma.decompress((HERE / "pickles" / version / f"{group}.xz").read_bytes()))


def assert_compiles_as_a_new_one(version, age, name):
    kernel, compiled = pickle.loads(stored(version, "kernels")[f"{age} {name}"])
    arch, dims = KERNELS[name]
    keys = compiled.plan.schedule.keys()

    assert kernel.compiled.ptx == bwgen.build(bwgen.sample(name), arch, "sim", SCHEDULE, dims).compiled.ptx
    assert keys.items() >= SCHEDULE.items()
    assert compiled.ptx == bwgen.compile(bwgen.sample(name), arch, keys, dims).ptx
    assert pickle.loads(pickle.dumps(compiled)).ptx == compiled.ptx


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("age", ["new", "used"])
@pytest.mark.parametrize("version", VERSIONS)
def test_an_old_kernel_compiles_as_a_new_one_does(version, age, name):
    assert_compiles_as_a_new_one(version, age, name)


@pytest.mark.parametrize("version", VERSIONS)
def test_an_old_kernel_runs(version):
    kernel, _ = pickle.loads(stored(version, "kernels")["used weight_grad"])
    assert kernel.last_report.clusters > 0
    assert kernel.check().passed


def test_an_old_plan_whose_schedule_no_longer_compiles_gives_way_to_the_default():
    schedule = Relic(None, None, None, None, 64, *[None] * 13)  # stages
    plan = SimpleNamespace(target=SM_90A, schedule=schedule, adjacent=(), requirements=())
    compiled = object.__new__(bwgen.Compiled)

    compiled.__setstate__({"spec": load(bwgen.sample("gemm")), "plan": plan})

    assert compiled.plan.schedule.keys()["stages"] < 64 and "wgmma" in compiled.ptx


def load_without_the_compilers_classes(folder):
    """The compiler keeps working on what it has imported, but a pickle can find none of it."""
    for name, (arch, dims) in KERNELS.items():
        _ = bwgen.build(bwgen.sample(name), arch, "sim", SCHEDULE, dims).compiled.ptx
    for path in Path(bwgen.__file__).parent.iterdir():
        if path.name not in ("plan", "kernel"):
            Path(folder, path.name).symlink_to(path)
    bwgen.__path__[:] = [folder]
    sys.meta_path[:] = [OldModules(), BuiltinImporter, FrozenImporter, PathFinder]  # no editable install
    for name in list(sys.modules):
        if name.split(".")[:2] in (["bwgen", "plan"], ["bwgen", "kernel"]):
            del sys.modules[name]
    sys.modules.update(dict.fromkeys(("bwgen.ir.builder", "bwgen.ir.ops", "bwgen.ir.values")))
    with pytest.raises(ModuleNotFoundError):
        import_module("bwgen.plan.plan")

    for version in VERSIONS:
        for name in KERNELS:
            assert_compiles_as_a_new_one(version, "used", name)


def test_an_old_pickle_needs_none_of_the_classes_of_its_plan_or_its_operations(tmp_path):
    script = f"import sys, {__name__} as tests; tests.load_without_the_compilers_classes(sys.argv[1])"
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=HERE.parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("version", VERSIONS)
def test_an_old_network_gives_the_results_that_it_gave(version):
    torch = pytest.importorskip("torch")
    network, x, y = pickle.loads(stored(version, "layers")["network"])
    torch.testing.assert_close(network(x), y)


def test_an_old_operator_multiplies():
    torch = pytest.importorskip("torch")
    operator = pickle.loads(stored("d9e846c", "layers")["operator"])
    a = torch.arange(32).reshape(4, 8).bfloat16() % 3
    assert torch.equal(operator(a, a), a @ a.T)


def test_a_spec_is_pickled_as_its_text():
    content = pickle.dumps(load_interface("kernel bare { in a: f32[4]; out d: f32[4] }"))
    assert b"Tensor" not in content
    assert [tensor.name for tensor in pickle.loads(content).tensors] == ["a", "d"]
