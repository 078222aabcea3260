"""Narrow, block-scaled and sparse operands in the forms that kernels take.

Each function takes a NumPy array or a torch tensor, and returns the same kind, on the same device.
"""

from bwgen.formats.checkpoints import QuantizedWeight, from_awq, from_compressed_tensors, from_gptq
from bwgen.formats.microscaling import Quantized, nvfp4_global_scale, quantize
from bwgen.formats.packing import pack, unpack
from bwgen.formats.scales import block_scales, unblock_scales
from bwgen.formats.sparsity import Compressed, compress, decompress

__all__ = [
    "Compressed",
    "Quantized",
    "QuantizedWeight",
    "block_scales",
    "compress",
    "decompress",
    "from_awq",
    "from_compressed_tensors",
    "from_gptq",
    "nvfp4_global_scale",
    "pack",
    "quantize",
    "unblock_scales",
    "unpack",
]
