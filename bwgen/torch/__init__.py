"""Layers and custom operators for PyTorch, which the rest of bwgen does not need."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("bwgen.torch needs PyTorch: `pip install torch`", name="torch")

from bwgen.torch.applying import record_specs
from bwgen.torch.attention import packed_attention, paged_attention, scaled_dot_product_attention
from bwgen.torch.experts import moe
from bwgen.torch.functions import linear, mlp
from bwgen.torch.losses import linear_cross_entropy
from bwgen.torch.modules import MLP, Linear
from bwgen.torch.norms import rms_norm
from bwgen.torch.operators import Operator, operator
from bwgen.torch.patching import patch
from bwgen.torch.quantized import QuantizedLinear

__all__ = [
    "MLP",
    "Linear",
    "Operator",
    "QuantizedLinear",
    "linear",
    "linear_cross_entropy",
    "mlp",
    "moe",
    "operator",
    "packed_attention",
    "paged_attention",
    "patch",
    "record_specs",
    "rms_norm",
    "scaled_dot_product_attention",
]
