import gc
import os

import pytest

import bwgen
from bwgen import DeviceError
from bwgen.runtime.cuda.driver import find_gpu
from tests.support.sweeps import thin_out

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, on cores that other tests need


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    thin_out(items)


def pytest_collection_finish():
    """A kernel is many small objects. By default, sweeping them and torch's takes a third of the time."""
    gc.freeze()
    gc.set_threshold(200_000, 4, 4)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            find_gpu()
        except DeviceError as error:
            pytest.skip(error.message)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The user's cubins and tuned schedules neither affect the tests nor are affected."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BWGEN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_kernels():
    """`patch` turns the option on for the whole process."""
    yield
    bwgen.compile_in_background(False)
