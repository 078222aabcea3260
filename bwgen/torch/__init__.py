"""Layers and custom operators for PyTorch, which the rest of bwgen does not need."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("bwgen.torch needs PyTorch: `pip install torch`", name="torch")

from bwgen.torch.functions import linear, mlp
from bwgen.torch.losses import linear_cross_entropy
from bwgen.torch.modules import MLP, Linear
from bwgen.torch.operators import Operator, operator

__all__ = ["MLP", "Linear", "Operator", "linear", "linear_cross_entropy", "mlp", "operator"]
