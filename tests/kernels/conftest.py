import pytest

from bwgen.runtime.cuda.driver import find_gpu
from tests.support.exact import Machine


@pytest.fixture(params=["sm_100a", "sm_90a", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request):
    """Each target in the simulator, and the GPU if there is one."""
    if request.param == "gpu":
        return Machine(find_gpu().target.name, "gpu")
    return Machine(request.param, "sim")


@pytest.fixture
def blackwell():
    return Machine("sm_100a", "sim")
