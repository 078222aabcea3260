from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("torch") else ["*.py"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Without a GPU, the kernels of CPU tensors run in the simulator."""
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param
