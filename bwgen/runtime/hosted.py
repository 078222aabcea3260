"""Arguments of any library as the NumPy values that the reference and the judge take."""

from __future__ import annotations

from typing import Any

import numpy as np

from bwgen.formats.sparsity import Compressed
from bwgen.ir.launch import Address
from bwgen.runtime.arrays.arguments import Arguments
from bwgen.runtime.arrays.sizes import shape_of
from bwgen.runtime.arrays.storage import settle
from bwgen.runtime.arrays.views import Array
from bwgen.runtime.devices import wait_for
from bwgen.runtime.staging import download
from bwgen.signature import LARGEST_I32


def host_values(arguments: Arguments, but: str) -> dict[str, Any]:
    """Copies of the tensors whose role is not `but`."""
    wait_for(arguments)
    values: dict[str, Any] = dict(arguments.numbers)
    for address, stored in arguments.arrays.items():
        tensor = stored.tensor
        if tensor.role != but and not address.metadata:
            values[tensor.name] = _copy(arguments, address)
            if tensor.sparse:
                metadata = _copy(arguments, Address(tensor.name, metadata=True))
                values[tensor.name] = Compressed(
                    values[tensor.name], metadata, shape_of(tensor, arguments.dims)
                )
    return values


def _copy(arguments: Arguments, address: Address) -> Array:
    given = arguments.arrays[address]
    settle(address, given, arguments.dims)  # for its checks
    bits = download(given.view).array().copy()
    if given.view.dtype == "int64":
        return bits.view(np.int64).clip(-LARGEST_I32 - 1, LARGEST_I32).astype(np.int32)
    return bits if address.metadata or given.packed is not None else bits.view(given.tensor.dtype_name)
