"""The simulator leaves every byte as a GPU does, at the edges of TMA, cp.async and bulk reductions."""

import json
import re

import numpy as np
import pytest

from bwgen import sim
from tests.sim.edges import EDGES, RECORD, START, digest, on_gpu, outcome

RECORDED = json.loads(RECORD.read_text("utf-8"))["edges"]
# The ISA leaves these undefined. A GPU drops bytes or goes on in silence, so the simulator refuses them.
UNDEFINED = re.compile(
    r"bulk \w+ of (8|20|24) bytes"
    r"|cp.async of (4 bytes given (5|8)|8 bytes given (9|16)|16 bytes given (17|32))$"
    r"|cp.async from a misaligned address given (3|16)"
)


@pytest.mark.parametrize("name", EDGES)
def test_the_simulator_does_what_a_gpu_was_recorded_to_do(name):
    if RECORDED[name].startswith("CUDA_ERROR") or UNDEFINED.match(name):
        with pytest.raises(sim.Fault) as caught:
            EDGES[name].after()
        assert caught.value.kind in ("illegal", "bounds")
    else:
        assert digest(EDGES[name].after()) == RECORDED[name]


@pytest.mark.gpu
def test_this_gpu_does_what_was_recorded():
    results = on_gpu([name for name in EDGES if not UNDEFINED.match(name)])
    assert {name: result for name, result in results.items() if outcome(result) != RECORDED[name]} == {}


def test_a_store_writes_all_of_the_16_bytes_in_which_a_row_ends():
    edge = EDGES["tensor store of u16 rows of 20"]
    (before, tile), (after, _) = edge.before(), edge.after()
    rows, old = (memory[START:].reshape(-1, 256) for memory in (after, before))
    np.testing.assert_array_equal(rows[:5, :48], tile.reshape(-1, 64)[:5, :48])
    np.testing.assert_array_equal(rows[:5, 48:], old[:5, 48:])
    np.testing.assert_array_equal(rows[5:], old[5:])


def test_a_load_stops_at_the_element():
    edge = EDGES["tensor load of u16 rows of 20"]
    memory, tile = edge.after()
    box = tile.reshape(-1, 64)[:8]
    np.testing.assert_array_equal(box[:5, :40], memory[START:].reshape(-1, 256)[:5, :40])
    assert not box[:, 40:].any() and not box[5:].any()


def test_a_store_whose_last_16_bytes_leave_the_array_says_why():
    edge = EDGES["tensor store in one dimension"]
    memory, tile = edge.before()
    arguments = [sim.TensorMap(memory[:42], **edge.map), memory[:42], tile]
    with pytest.raises(sim.Fault, match="writes whole 16 bytes"):
        sim.launch(edge.ptx, arguments, block=32, shared_bytes=len(tile) + 8)
