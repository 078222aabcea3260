import re

import pytest

import bwgen
from benchmarks import instructions
from bwgen.runtime.samples import samples

LISTING = """
        /*0000*/  UTCHMMA peeled ;
.L_tiles:
        /*0010*/  NOP ;
.L_steps:
        /*0020*/  SYNCS.TRYWAIT P0 ;
        /*0030*/  @!P0 BRA `(.L_retry) ;
.L_ready:
        /*0040*/  UTCHMMA first ;
        /*0050*/  UTCHMMA second ;
        /*0060*/  BRA.U UP1, `(.L_committed) ;
        /*0070*/  UTCBAR ;
.L_committed:
        /*0080*/  @P1 BRA `(.L_steps) ;
        /*0090*/  @P2 BRA `(.L_tiles) ;
        /*00a0*/  EXIT ;
.L_retry:
        /*00b0*/  SYNCS.TRYWAIT P0 ;
        /*00c0*/  @!P0 BRA `(.L_retry) ;
        /*00d0*/  BRA `(.L_ready) ;
"""


def test_the_count_takes_in_a_commit_that_a_branch_could_skip_but_no_retry_and_no_outer_loop():
    loop = instructions.issuing_loop(LISTING)
    assert (len(loop.instructions), loop.mmas, loop.per_four_mmas) == (7, 2, 14)


@pytest.mark.parametrize(("sample", "most"), instructions.CUTLASS.items())
def test_the_issuing_warp_runs_no_more_instructions_than_cutlass_does(sample, most):
    try:
        cubin = bwgen.compile(samples()[sample], dims=dict.fromkeys("MNK", 8192)).cubin
        listing = instructions.disassemble(cubin)
    except bwgen.DeviceError as error:
        pytest.skip(error.message)
    loop = instructions.issuing_loop(listing)
    assert loop.mmas >= 4
    assert loop.per_four_mmas <= most


@pytest.mark.parametrize("rows", [16, 4096])
def test_the_first_tile_is_found_before_the_wait_for_the_earlier_kernel(rows):
    try:
        cubin = bwgen.compile(samples()["gemm"], "sm_90a", dims={"M": rows, "N": 4096, "K": 4096}).cubin
        listing = instructions.disassemble(cubin)
    except bwgen.DeviceError as error:
        pytest.skip(error.message)
    before_wait, after_wait = listing[: listing.index("UTMALDG")].split("ACQBULK")
    quotient = re.compile(r"IMAD\.(HI|WIDE)\.U32")  # a product with a reciprocal
    assert quotient.search(before_wait) and not quotient.search(after_wait)
    assert "MUFU.RCP" not in after_wait
