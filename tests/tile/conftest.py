from tests.kernels.conftest import blackwell, machine  # noqa: F401
