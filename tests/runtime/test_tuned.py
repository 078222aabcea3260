"""The schedules that `bwgen tune` stores."""

import json
import os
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
        (lambda whole: whole.replace(b'"swap": 0', b'"swap": false'), "`swap`"),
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


@pytest.mark.parametrize(
    ("sample", "digest"),
    [
        ("gemm", "16abeaa36e5f2085769b32d7b5593b53"),
        ("weight_grad", "2f715f2e37cbcb0b41deb70a840e35cf"),
        ("fp8_blockwise", "51eda03721c0f9e75fb907ad2316bf39"),
        ("moe", "bb1d65adba74d4daddbbc4687778fa9c"),
        ("swiglu", "e5e98096cf0f04a05c282f12aaa2c0a9"),
    ],
)
def test_the_files_of_the_first_release_are_still_found(tmp_path, sample, digest):
    """A file's name is a digest of the fields of `Problem`, so a change to those would lose it."""
    spec = load(bwgen.sample(sample))
    (tmp_path / "tuned").mkdir()
    entry = {"version": 1, "schedule": {"tile": [64, 64, 128], "stages": 3, "raster": 5}}
    (tmp_path / "tuned" / f"{digest}.v1.json").write_text(json.dumps(entry))

    schedule = tuned.lookup(spec, SM_90A, "NVIDIA H100 80GB HBM3", Call(spec.dims, 132))

    assert schedule == {"tile": (64, 64, 128), "stages": 3, "raster": 5}
    assert bwgen.compile(spec, "sm_90a", schedule).plan.schedule.keys().items() >= schedule.items()


def test_a_schedule_that_cannot_be_stored_is_an_error_with_the_reason(monkeypatch):
    monkeypatch.setenv("BWGEN_CACHE_DIR", "~nobody_here/x")
    spec = load(SCALED)
    with pytest.raises(bwgen.Error, match="`~nobody_here` is unknown"):
        tuned.store(spec, SM_90A, "Mock", Call(spec.dims, 4), {"stages": 2})
