from tests.kernels.conftest import machine  # noqa: F401
