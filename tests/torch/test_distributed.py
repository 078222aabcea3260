import os
import subprocess
import sys
from pathlib import Path

import pytest

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
SHARDING = ("fsdp2", "fsdp2_by_layer", "tensor_parallel")


@pytest.mark.parametrize(
    ("wrapper", "device", "ranks"),
    [
        *(pytest.param(wrapper, "cpu", 2, marks=pytest.mark.exhaustive) for wrapper in ("ddp", *SHARDING)),
        *(pytest.param(wrapper, "cuda", 1, marks=pytest.mark.gpu) for wrapper in ("ddp", "fsdp1", *SHARDING)),
    ],
)
def test_accumulated_gradients_are_averaged_over_the_ranks(tmp_path, wrapper, device, ranks):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command, store = (
        [sys.executable, "-m", "tests.torch.rank", wrapper, device],
        (tmp_path / "store").as_uri(),
    )
    processes = [
        subprocess.Popen(
            [*command, str(rank), str(ranks), store], env=environment, cwd=Path(__file__).parents[2]
        )
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
