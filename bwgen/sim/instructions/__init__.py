"""One module for each group of instruction families. Importing a module registers its decoders."""

from bwgen.sim.instructions import (  # noqa: F401
    arithmetic,
    atomics,
    barriers,
    bulk,
    control,
    cp_async,
    fences,
    lanes,
    launch_control,
    loads,
    mbarriers,
    moves,
    tensor_copies,
    tensor_memory,
    tensor_mma,
    warp_mma,
    wgmma,
)
