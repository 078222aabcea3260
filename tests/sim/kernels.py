"""Small kernels written by hand, and the means to break them one line at a time."""

import re

import numpy as np
import pytest

from bwgen import sim

SEEDS = range(4)


def kernel(body, params=".param .u64 data", target="sm_100a", directives=""):
    """A module round a body, which finds %t (its thread), %w (its warp), %s (shared memory) and %data."""
    pointers = re.findall(r"\.u64 (\w+)", params)
    maps = re.findall(r"(\w+)\[128\]", params)
    return "\n".join(
        [
            f".version 8.8\n.target {target}\n.address_size 64\n.extern .shared .align 1024 .b8 smem[];",
            f".visible .entry test({params}) {directives} {{",
            ".reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<40>, %t, %w, %s; .reg .b64 %d<8>;",
            *(f".reg .b64 %{name}; ld.param.u64 %{name}, [{name}];" for name in pointers),
            *(f".reg .b64 %{name}; cvta.param.u64 %{name}, {name};" for name in maps),
            "mov.u32 %t, %tid.x; shr.u32 %w, %t, 5; mov.u32 %s, smem;",
            body,
            "ret;\n}",
        ]
    )


def wait(address, parity):
    return f"{{ .reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [{address}], {parity}; @!p bra L; }}"


def edited(ptx, old, new=""):
    assert old in ptx, old
    return ptx.replace(old, new)


def without(ptx, tag):
    """The PTX less the lines that end in the comment `// tag`."""
    shorter, count = re.subn(rf"(?m)^.*// {re.escape(tag)}$", "", ptx)
    assert count, tag
    return shorter


def line_of(ptx, text):
    return ptx[: ptx.index(text)].count("\n") + 1


def run(body, data=None, block=32, target="sm_100a", directives="", **launch):
    """Launch a body on one array of words, and give the array."""
    data = np.zeros(block, np.uint32) if data is None else data
    ptx = kernel(body, target=target, directives=directives)
    sim.launch(ptx, [data], block=block, **{"shared_bytes": 1024} | launch)
    return data


def fault(launch, *args, **options):
    """The fault of the last seed, when every seed gives one of the same kind."""
    faults = []
    for seed in SEEDS:
        with pytest.raises(sim.Fault) as caught:
            launch(*args, seed=seed, **options)
        faults.append(caught.value)
    assert len({each.kind for each in faults}) == 1, "\n".join(map(str, faults))
    return faults[-1]


STORE_R0 = "mad.wide.u32 %d0, %t, 4, %data; st.global.u32 [%d0], %r0;"
