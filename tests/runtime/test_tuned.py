"""The schedules that `bwgen tune` stores."""

import json
import os
import re
import struct

import pytest

import bwgen
from bwgen import tuned
from bwgen.isa.targets import SM_90A
from bwgen.lang import load
from bwgen.signature import Call
from tests.runtime.samples import SCALED, integers

A, B = integers(24, 32), integers(40, 32)


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BWGEN_CACHE_DIR", str(tmp_path))


@pytest.fixture
def stored(machine):
    """The path of a schedule for `SCALED` with a raster of 3."""
    machine(executes=False)
    kernel = bwgen.build(SCALED)
    schedule = kernel.compiled.plan.schedule.keys() | {"stages": 2, "raster": 3}
    return tuned.store(kernel.spec, SM_90A, "Mock", kernel.call_for(A, B, 1.0), schedule)


def raster(text=SCALED, a=A, **keys):
    return bwgen.build(text, schedule=keys).compiled_for(a, B, 1.0).plan.schedule.keys()["raster"]


def test_a_stored_schedule_serves_later_builds_of_the_same_mathematics(stored, caplog):
    assert raster("# renamed\n" + SCALED.replace("scaled", "other").replace("24", "512")) == 3
    assert raster(stages="auto") == 3
    assert 3 not in (raster(SCALED.replace("alpha *", "alpha +")), raster(a=A[:8]), raster(a=A.T.copy().T))
    assert raster(stages=2) != 3
    assert tuned.lookup(load(SCALED), SM_90A, "another card", Call(load(SCALED).dims, 4)) is None
    assert not caplog.messages


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda whole: b"", "line 1"),
        (lambda whole: b"[]", "lacks"),
        (lambda whole: whole[:-9], "damaged"),
        (lambda whole: struct.pack("d", -1), "damaged"),
        (lambda whole: b"[" * 200_000, "damaged"),
        (lambda whole: whole.replace(b'"raster": 3', b'"raster": ' + b"9" * 5000), "damaged"),
        (lambda whole: whole.replace(b'"raster": 3', b'"raster": [[3]]'), "`raster`"),
        (lambda whole: whole.replace(b'"raster": 3', b'"raster": {}'), "`raster`"),
        (lambda whole: re.sub(rb'"swap": \d', b'"swap": false', whole), "`swap`"),
        (lambda whole: whole.replace(b'"raster"', b'"future"'), "no key `future`"),
        (lambda whole: whole.replace(b'"stages": 2', b'"stages": 64'), "shared memory"),
        (lambda whole: whole.replace(b'"stages": 2', b'"stages": "2"'), "takes a number"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_once_and_left_alone(stored, caplog, damage, reason):
    stored.write_bytes(damaged := damage(stored.read_bytes()))

    assert 3 not in (raster(), raster())
    (message,) = caplog.messages
    assert str(stored) in message and reason in message
    assert stored.read_bytes() == damaged


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to(path)])
def test_what_is_no_file_is_no_schedule(stored, make):
    stored.unlink()
    make(stored)
    assert raster() != 3


WIDE = """kernel wide {
  dim M = 8, N = 8, K = 8
  in x: f32[M, K]; in w: f32[2 * N, K]; in c: i8[M, N / 2]; in alpha: f32; out y: f32[M, N]; out r: f32[M]
  precision = tf32
  let h[m, j] = sum(k, w[j, k] * x[m, k] / 3) * alpha
  let g[m, n] = tanh(c[m, (n + 1) / 2] * 0.1)
  r[m] = max(j, h[m, j])
  y[m, n] = where(m <= n and not c[m, n / 2], -inf, bf16(h[m, 2 * n]) - g[m, n] * (g[m, n] - h[m, 2 * n + 1]))
}"""
FILES = {
    "fast_f32": "410c3daab734f618908932d1c9864af7",
    "fp8_blockwise": "6486ea8f27352c8be9c5f13f6282de22",
    "fp8_rowwise": "42ff8589fbcd1063a24ac548db6d471a",
    "gemm": "8aac2d4e8290c073df95a5352f766e87",
    "gemm_pair": "76a4e51026af937a2d53a5a07f1bc925",
    "int8": "0bbb1442728dd86052c3f1e9649845ff",
    "linear_gelu": "7257edac806fe0207aa4b0abc7826376",
    "moe": "f314340efda6cf007993acde504292fc",
    "mxfp8": "009b1ec997b39a9989c93e4746194520",
    "nvfp4": "43d2d426329f0aeb74af324a55f186dd",
    "residual_norm": "71532e1e5c3b0c17b15e346fc9e1dd8a",
    "sparse": "342935fc276261c4c5064e1127e9217f",
    "swiglu": "61c7b80567d745d97529234df8c4ff20",
    "swiglu_interleaved": "0bf6f397327fc0ee3a8da85ea9f66f94",
    "weight_grad": "c88996b68070e2c2704f7d7f73385103",
    "wide": "5895540a817cef194096ea319fa1ed54",
}


@pytest.mark.parametrize("name", FILES)
def test_the_name_of_a_file_never_changes(name):
    """It is a digest of the canonical text, so a change to that or to the printer loses schedules."""
    spec = load(WIDE if name == "wide" else bwgen.sample(name))
    path = tuned.store(spec, SM_90A, "NVIDIA H100 80GB HBM3", Call(spec.dims, 132), {"stages": 3})
    assert path.name == f"{FILES[name]}.v2.json"


def test_a_build_uses_a_file_of_format_1(stored):
    entry = json.loads(stored.read_text()) | {"version": 1}
    entry["key"]["mathematics"] = "0" * 64
    stored.unlink()
    stored.with_name(f"{'0' * 32}.v1.json").write_text(json.dumps(entry))
    assert raster() == 3


def test_a_schedule_that_cannot_be_stored_is_an_error_with_the_reason(monkeypatch):
    monkeypatch.setenv("BWGEN_CACHE_DIR", "~nobody_here/x")
    spec = load(SCALED)
    with pytest.raises(bwgen.Error, match="`~nobody_here` is unknown"):
        tuned.store(spec, SM_90A, "Mock", Call(spec.dims, 4), {"stages": 2})
