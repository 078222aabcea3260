"""Copies at the edges of what TMA and cp.async define, each a kernel for the simulator and for a GPU.

`python -m tests.sim.edges` runs them on a GPU, and records in edges.json what each one did.
"""

import hashlib
import itertools
import json
import re
import sys
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np

from bwgen import sim
from bwgen.measure.children import Failure, in_children
from bwgen.runtime.arrays.views import aligned_bytes
from bwgen.runtime.cuda.driver import find_gpu
from tests.sim.kernels import kernel
from tests.support import card

RECORD = Path(__file__).with_suffix(".json")
TILE, MEMORY, START = 4096, 16384, 2048  # bytes: of shared memory, of global, and before the tensor there
TYPES = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32_ftz", "tf32", "tf32_ftz"]
_FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f64": np.float64}
_BARRIER = f"%s+{TILE}"
_STORED = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"


def size_of(type):
    return int("".join(filter(str.isdigit, type))) // 8


def _noise(seed, size):
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(size), np.uint8)


def _corners(type):
    """Sixteen values at which arithmetic has a choice to make."""
    bits, unsigned = 8 * size_of(type), f"u{size_of(type)}"
    if "f" not in type:
        top = 1 << bits - 1
        return np.array([0, 1, 2, 3, 7, 100, top - 2, top - 1], unsigned) + np.array([[0], [top]], unsigned)
    dtype = _FLOATS.get(type, np.float32)
    info = ml_dtypes.finfo(dtype)
    tiny = [info.smallest_subnormal, float(info.smallest_normal) * 0.75, info.smallest_normal]
    codes = np.array([0, *tiny, 1, info.max, np.inf, np.inf], dtype).view(unsigned)
    codes[-1] += 5  # a NaN with a payload
    return codes + np.array([[0], [1 << bits - 1]], unsigned)


@dataclass(frozen=True)
class Edge:
    """Thread 0 runs `body`, between a tile at %s and the memory at %data, which the tensor map also has."""

    body: str
    map: dict = field(default_factory=lambda: {"dtype": 0, "dims": [16], "strides": [], "box": [16]})
    corners: str = ""  # a type, whose corner values meet in every pair at the start of tensor and tile
    base: int = 0  # of the tensor, past %data

    @property
    def ptx(self):
        def copy(source, target):
            return f"""{{ mul.lo.u32 %r0, %t, 16; L: add.u32 %r1, %s, %r0; cvt.u64.u32 %d0, %r0;
                add.u64 %d0, %d0, %tile; ld.{source[0]}.v4.u32 {{%r4, %r5, %r6, %r7}}, [{source[1]}];
                st.{target[0]}.v4.u32 [{target[1]}], {{%r4, %r5, %r6, %r7}};
                add.u32 %r0, %r0, 512; setp.lt.u32 %p0, %r0, {TILE}; @%p0 bra L; }}"""

        places = ("global", "%d0"), ("shared", "%r1")
        body = f"""{copy(*places)}
            setp.ne.u32 %p1, %t, 0; @!%p1 mbarrier.init.shared.b64 [{_BARRIER}], 1;
            fence.proxy.async; bar.sync 0; @%p1 bra DONE;
            {self.body}
            DONE: bar.sync 0;
            {copy(*places[::-1])}"""
        return kernel(body, ".param .align 64 .b8 map[128], .param .u64 data, .param .u64 tile", "sm_90a")

    def before(self):
        """Global memory, and the tile."""
        memory, tile = aligned_bytes(MEMORY), aligned_bytes(TILE)
        memory[:], tile[:] = _noise("memory", MEMORY), _noise("tile", TILE)
        if self.corners:
            values = _corners(self.corners).ravel()
            memory[START:].view(values.dtype)[:256] = np.repeat(values, 16)
            tile.view(values.dtype)[:256] = np.tile(values, 16)
        return memory, tile

    def after(self, launch=sim.launch):
        memory, tile = self.before()
        tensor_map = sim.TensorMap(memory[START + self.base :], **self.map)
        launch(self.ptx, [tensor_map, memory[START:], tile], block=32, shared_bytes=TILE + 8)
        return memory, tile


def _expecting(size, copy):
    """If other than `size` bytes arrive, the wait gives up, and says so in the tile's last word."""
    return f"""mbarrier.arrive.expect_tx.shared.b64 _, [{_BARRIER}], {size}; {copy} mov.u32 %r9, 2000;
        WAIT: mbarrier.test_wait.parity.shared.b64 %p3, [{_BARRIER}], 0; @%p3 bra DONE;
        nanosleep.u32 10000; sub.u32 %r9, %r9, 1; setp.ne.u32 %p3, %r9, 0; @%p3 bra WAIT;
        st.shared.u32 [%s+{TILE - 4}], 0;"""


def tensor(action, type, dims, box, at, strides=None, shared=0, base=0, corners=False, **options):
    """A load, a store or a reduction of one box. Rows are 256 bytes apart, unless `strides` differs."""
    strides = [256, 1024, 2048, 4096][: len(dims) - 1] if strides is None else strides
    rank, where = f"{len(dims)}d", f"[%map, {{{', '.join(map(str, at))}}}]"
    if action == "load":
        steps = options.get("element_strides", [1] * len(box))
        count = box[0] * prod(-(-size // step) for size, step in zip(box[1:], steps[1:], strict=True))
        copy = f"cp.async.bulk.tensor.{rank}.shared::cluster.global.mbarrier::complete_tx::bytes"
        body = _expecting(count * size_of(type), f"{copy} [%s+{shared}], {where}, [{_BARRIER}];")
    else:
        verb, operation = ("cp", "") if action == "store" else ("cp.reduce", f".{action}")
        copy = f"{verb}.async.bulk.tensor.{rank}.global.shared::cta{operation}.bulk_group"
        body = f"{copy} {where}, [%s+{shared}]; {_STORED}"
    numbers = {"dtype": TYPES.index(type), "dims": dims, "strides": strides, "box": box} | options
    return Edge(body, numbers, type if corners else "", base)


def bulk(action, size, memory=0, shared=0, type=""):
    """The same without a tensor map. The size is in a register, or the assembler would judge it."""
    far, near, sized = f"[%data+{memory}]", f"[%s+{shared}]", f"shr.u32 %r8, %t, 8; add.u32 %r8, %r8, {size};"
    if action == "load":
        copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        return Edge(sized + _expecting(size, f"{copy} {near}, {far}, %r8, [{_BARRIER}];"))
    keeps = ".noftz" if action == "add" and type in ("f16", "bf16") else ""
    verb, operation = ("cp", "") if action == "store" else ("cp.reduce", f".{action}{keeps}.{type}")
    copy = f"{verb}.async.bulk.global.shared::cta.bulk_group{operation}"
    return Edge(f"{sized} {copy} {far}, {near}, %r8; {_STORED}", corners=type)


def by_thread(size, reads, memory=0, shared=0, source="%data"):
    """A cp.async that reads so many bytes, or with a bool, that is told whether to ignore its source."""
    limit = "%p2" if isinstance(reads, bool) else "%r8"
    return Edge(
        f"""shr.u32 %r8, %t, 8; add.u32 %r8, %r8, {int(reads)}; setp.ne.u32 %p2, %r8, 0;
        mov.u64 %d1, {source};
        cp.async.ca.shared.global [%s+{shared}], [%d1+{memory}], {size}, {limit}; cp.async.wait_all;"""
    )


def _boxes(action):
    for type in ("u8", "u16", "u32", "u64"):
        piece = 16 // size_of(type)
        for length in sorted({1, piece, piece + 1, 2 * piece + piece // 2, 3 * piece - 1}):
            yield f"of {type} rows of {length}", (type, [length, 5], [4 * piece, 8], [0, 0]), {}
    for swizzle in (1, 2, 3):
        row = 8 << swizzle
        ragged = "u16", [2 * row - 5, 13], [row, 16], [row, 0]
        yield f"with swizzle {swizzle}", ragged, {"swizzle": swizzle}
        for shared in (128, 384):
            yield f"with swizzle {swizzle} at byte {shared}", ragged, {"swizzle": swizzle, "shared": shared}
        for narrow in {8, row // 2, row - 8}:
            shape = "u16", [100, 16], [narrow, 16], [0, 0]
            yield f"of {narrow} columns with swizzle {swizzle}", shape, {"swizzle": swizzle}
    yield "in one dimension", ("u16", [21], [32], [0]), {}
    yield "in three dimensions", ("u16", [21, 3, 2], [16, 4, 4], [16, 1, 1]), {}
    yield "in five dimensions", ("u32", [5, 3, 2, 1, 2], [8, 2, 2, 2, 2], [0, 2, 0, 0, 1]), {}
    for at in ([24, 0], [32, 0], [0, 5], [1 << 20, 1 << 30], [-8, 0], [0, -1], [-64, -64], [1, 0], [4, 0]):
        yield f"at {at}", ("u16", [21, 5], [16, 4], at), {}
    for shared in (16, 64):
        yield f"at shared byte {shared}", ("u16", [64, 8], [16, 4], [0, 0]), {"shared": shared}
    for steps in ([1, 2], [1, 3], [2, 1]):
        yield f"in steps of {steps}", ("u16", [21, 7], [32, 8], [0, 1]), {"element_strides": steps}
    yield "of one row with stride 0", ("u16", [21, 1], [32, 4], [0, 0]), {"strides": [0]}
    yield "of a tensor 16 bytes into a sector", ("u16", [3, 5], [16, 4], [0, 0]), {"base": 16}
    for type in ("f32", "f32_ftz", "tf32", "tf32_ftz"):
        yield f"of corner values of {type}", (type, [64, 16], [64, 16], [0, 0]), {"corners": True}
    for type in ("u16", "f16", "bf16", "f32", "f64", "f32_ftz", "tf32"):
        yield f"of {type} with NaN fill", (type, [5, 3], [16, 4], [0, 0]), {"oob_fill": 1}
    if action == "load":
        yield "of rows that overlap", ("u16", [21, 5], [32, 8], [0, 0]), {"strides": [16]}
        yield "of rows with stride 0", ("u16", [21, 5], [32, 8], [0, 0]), {"strides": [0]}


def _maps():
    plain = {"type": "u16", "dims": [64, 8], "box": [16, 4], "at": [0, 0]}
    changes = [
        {"dims": [0, 8]},
        {"dims": [64, 0]},
        {"strides": [264]},
        {"base": 8},
        {"box": [12, 4]},
        {"box": [264, 1]},
        {"box": [32, 4], "swizzle": 1},
        {"box": [128, 16], "dims": [8, 1]},
    ]
    for change in changes:
        yield f"map with {', '.join(f'{key} {value}' for key, value in change.items())}", plain | change


def _edges():
    for action in ("load", "store"):
        for name, shape, options in _boxes(action):
            yield f"tensor {action} {name}", tensor(action, *shape, **options)
        for size, memory, shared in [(48, 16, 16), (0, 0, 0), (8, 0, 0), (24, 0, 0), (32, 8, 0), (32, 0, 8)]:
            name = f"bulk {action} of {size} bytes at global {memory}, shared {shared}"
            yield name, bulk(action, size, memory, shared)
    for name, numbers in _maps():
        yield name, tensor("load", **numbers)
    table = [*itertools.product(("add", "min", "inc", "and"), TYPES)]
    for action, type in [
        *table,
        ("max", "s64"),
        ("max", "bf16"),
        ("dec", "u32"),
        ("or", "u64"),
        ("xor", "u32"),
    ]:
        row = 256 // size_of(type)
        yield f"tensor {action} of {type}", tensor(action, type, [row, 16], [row, 16], [0, 0], corners=True)
    for action, type in [("add", "f32"), ("add", "bf16"), ("add", "u32"), ("min", "s32"), ("and", "u32")]:
        yield f"tensor {action} of {type} rows of 13", tensor(action, type, [13, 5], [32, 8], [0, 0])
    for at in ([-4, 0], [0, -1], [1, 0], [16, 5]):
        yield f"tensor add at {at}", tensor("add", "f32", [13, 5], [8, 4], at)
    yield "tensor add with swizzle 3", tensor("add", "f32", [29, 13], [32, 16], [0, 0], swizzle=3)
    legal = {
        "add": "u32 s32 u64 f16 bf16 f32 f64",
        **dict.fromkeys(("min", "max"), "u32 s32 u64 s64 f16 bf16"),
        **dict.fromkeys(("inc", "dec"), "u32"),
        **dict.fromkeys(("and", "or", "xor"), "b32 b64"),
    }
    for action, types in legal.items():
        for type in types.split():
            yield f"bulk {action} of {type}", bulk(action, TILE, type=type)
    for size, memory in [(0, 0), (20, 0), (32, 4)]:
        yield f"bulk add of {size} bytes at global {memory}", bulk("add", size, memory, type="f32")
    for size in (4, 8, 16):
        for reads in (0, 1, size - 1, size, size + 1, 2 * size, False, True):
            yield f"cp.async of {size} bytes given {reads}", by_thread(size, reads)
    for reads in (0, 3, 16, True):
        yield f"cp.async from a misaligned address given {reads}", by_thread(16, reads, memory=4)
        yield f"cp.async to a misaligned address given {reads}", by_thread(16, reads, shared=4)
        yield f"cp.async from a null pointer given {reads}", by_thread(16, reads, source="0")


EDGES = dict(_edges())


def digest(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def _on_gpu(name):
    return EDGES[name].after(card.launch)


def on_gpu(names):
    """Each edge's memory and tile, or how it failed. A fault ends its process, so each runs in a child."""
    return dict(in_children(_on_gpu, names, seconds=8, at_once=8, reuse=True))


def outcome(result):
    if not isinstance(result, Failure):
        return digest(result)
    code = re.search(r"CUDA_ERROR_\w+", result.text)
    return code[0] if code else result.text


if __name__ == "__main__":
    results = on_gpu(list(EDGES))
    outcomes = {name: outcome(results[name]) for name in EDGES}
    RECORD.write_text(json.dumps({"gpu": find_gpu().name, "edges": outcomes}, indent=1) + "\n", "utf-8")
    if sys.argv[1:]:  # a file for the bytes themselves
        kept = {name: np.concatenate(r) for name, r in results.items() if not isinstance(r, Failure)}
        np.savez_compressed(sys.argv[1], **kept)
