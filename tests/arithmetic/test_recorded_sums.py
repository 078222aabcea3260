"""Words that B200, H100 and H200 GPUs produced, recorded by Khattak and Mikaitis and by SF Tensor."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from bwgen.isa.formats import E4M3, E8M0, FORMATS, I8, I32, TF32
from bwgen.sim.layouts import selected_k
from bwgen.sim.sums import multiply_accumulate, warp_sums

VECTORS = Path(os.environ.get("BWGEN_VECTORS", Path(__file__).parents[3] / "shared/tensor-core-vectors"))
TYPES = FORMATS | {"tf32": TF32, "s8": I8, "s32": I32, "ue8m0": E8M0, "ue4m3": E4M3}
WMMA = ["bf16_f32", "f16_f16", "f16_f32", "tf32_f32"]
FP8 = ["e4m3", "e5m2"]
KINDS = ["f16", "tf32", "f8f6f4", "i8", "mxf8f6f4", "mxf4", "sp_mxf8f6f4", "sp_mxf4"]

pytestmark = pytest.mark.skipif(not VECTORS.is_dir(), reason="set BWGEN_VECTORS to the recorded rows")


@pytest.mark.parametrize(
    "name",
    [f"{gpu}_wmma_{types}" for gpu in ("b200", "h100", "h200") for types in WMMA]
    + [f"h100_wgmma_{source}_f32" for source in FP8]
    + [f"{gpu}_mmasync_{source}_f16" for gpu in ("b200", "h100", "h200") for source in FP8]
    + [f"b200_mmasync_{source}_f32" for source in FP8],
)
def test_every_recorded_warp_and_warpgroup_row_is_reproduced(name):
    _, unit, source, result = name.split("_")
    a, b, c, d = map(np.load(VECTORS / f"{name}.npz").get, "abcd")
    types = {"a_type": TYPES[source], "b_type": TYPES[source], "d_type": TYPES[result]}
    sums = partial(multiply_accumulate, unit=unit) if unit == "wgmma" else warp_sums  # wmma is mma.sync
    ours = [
        sums(a[rows], b[rows], np.diag(c[rows]).astype(np.uint32), **types).diagonal()
        for rows in np.split(np.arange(3000), 60)
    ]
    np.testing.assert_array_equal(np.concatenate(ours), d)


def tcgen05_word(row):
    a, options = row["a"][None], {key: TYPES[row[key]] for key in ("a_type", "b_type", "d_type")}
    if "sfa" in row:
        count = row["sf_count"]
        options |= {"a_scales": row["sfa"][None, :count], "b_scales": row["sfb"][None, :count]}
        options["scale_type"] = TYPES[row["sf_type"]]
    if "meta" in row:
        codes = row["meta"][:, None] >> np.arange(0, 32, 4) & 15
        options["selected"] = selected_k(codes.reshape(1, 16), 512 // a.size)
        a = np.take_along_axis(a, options["selected"], axis=1)
    c, saturate = np.array([[row["c"]]]), bool(row.get("saturate"))
    return multiply_accumulate(a, row["b"][None], c, unit="tcgen05", saturate=saturate, **options).item()


@pytest.mark.parametrize("kind", KINDS)
def test_every_recorded_tcgen05_row_is_reproduced(kind):
    columns = dict(np.load(VECTORS / f"b200_tcgen05_{kind}.npz"))
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    assert [hex(tcgen05_word(row)) for row in rows] == [hex(word) for word in columns["d"]]
