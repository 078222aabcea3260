"""PTX from compilers in use on real GPUs. Right answers show that the simulator reads it as a GPU does."""

import numpy as np
import pytest

from bwgen import sim
from tests.witnesses import from_cutlass, from_triton
from tests.witnesses.cache import generated

WITNESSES = {f"cutlass_{name}": witness for name, witness in from_cutlass.WITNESSES.items()}
WITNESSES |= {f"triton_{name}": witness for name, witness in from_triton.WITNESSES.items()}


def aligned(array):
    """A copy on 256 bytes, as a GPU's allocator would place it."""
    memory = np.empty(array.nbytes + 256, np.uint8)
    placed = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 256)
    placed[...] = array
    return placed


def argument(param, buffers):
    match param:
        case {"pointer": name}:
            return buffers[name]
        case {"map": {"buffer": name, **encoding}}:
            return sim.TensorMap(buffers[name], **encoding)
        case {"bytes": data, "fields": fields}:
            placed = {int(offset): argument(field, buffers) for offset, field in fields.items()}
            return sim.Struct(bytes.fromhex(data), placed)
    [(dtype, number)] = param.items()
    return np.dtype(dtype).type(number)


@pytest.mark.witness
@pytest.mark.parametrize("name", WITNESSES)
def test_another_compilers_kernel_gives_the_right_answer_with_no_alarm(name):
    ptx, launch = generated(name, WITNESSES[name])
    shape = {key: tuple(launch[key]) for key in ("grid", "block", "cluster")}
    for seed in range(3):
        buffers, expected, tolerance = WITNESSES[name].problem.draw(
            np.random.default_rng(seed), launch["layouts"]
        )
        buffers = {key: aligned(array) for key, array in buffers.items()}
        arguments = [argument(param, buffers) for param in launch["params"]]

        sim.launch(ptx, arguments, **shape, shared_bytes=launch["shared_bytes"], seed=seed)

        wrong = ~(np.abs(buffers["D"].astype(float) - expected) <= tolerance)
        assert not wrong.any(), f"seed {seed}: {wrong.sum()} wrong, the first at {np.argwhere(wrong)[0]}"
