import ctypes.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bwgen.compiler import Compiler
from bwgen.runtime.cuda import driver
from bwgen.runtime.cuda.pools import CuPyPool
from bwgen.runtime.notices import notice
from tests.runtime.mock_cupy import MockCupy
from tests.runtime.mock_driver import Library, MockDriver

_loaded = []  # the process holds the library's callbacks to its end


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    if ctypes.util.find_library("cuda") or Path("/dev/nvidiactl").exists() or not shutil.which("cc"):
        pytest.skip("the mock driver needs a C compiler, and a machine without the real one")
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", source, "-o", path], check=True)
    _loaded.append(Library(path))
    return _loaded[-1]


@pytest.fixture
def machine(libcuda, monkeypatch):
    """Takes MockDriver's arguments, and makes that the machine's driver. Its `cupy` makes arrays there."""
    compile = Compiler.compile

    def noting(*args):
        compiled = compile(*args)
        libcuda.driver.compiled += compiled.passes
        return compiled

    def install(**description):
        for remembered in (driver.api, driver.gpus, notice):
            remembered.cache_clear()
        monkeypatch.setattr(CuPyPool, "_streams", {})
        libcuda.driver = mock = MockDriver(**description)
        mock.cupy = MockCupy(mock)
        monkeypatch.setitem(sys.modules, "cupy", mock.cupy)
        return mock

    monkeypatch.setattr(Compiler, "compile", noting)
    yield install
    used = libcuda.driver
    install(capabilities=())
    if used.errors:
        raise used.errors[0]
    assert used.thread.mode == 0, "the thread was left in relaxed capture mode"
