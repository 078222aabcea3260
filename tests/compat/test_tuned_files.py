"""The tuned schedules of format 1. The first release wrote the files in `tuned/`."""

import json
import os
import shutil
from pathlib import Path

import pytest

import bwgen
from bwgen import tuned
from bwgen.compat import schedules
from bwgen.isa.targets import SM_90A, SM_100A
from bwgen.lang import load
from bwgen.runtime.notices import notice
from bwgen.signature import Call, MemoryLayout

RELEASED = Path(__file__).parent / "tuned"
NAMES = ["gemm", "swiglu", "moe", "fp8_blockwise", "weight_grad"]
CARD = "NVIDIA H100 80GB HBM3"
SCHEDULE = {"tile": (64, 64, 128), "stages": 3, "raster": 5}
GEMM_FILE = "16abeaa36e5f2085769b32d7b5593b53.v1.json"
GEMM = bwgen.sample("gemm").read_text()
OWN = GEMM.replace("kernel gemm", "kernel own").replace("= sum", "= 2 * sum")  # a user's, which no sample is


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("BWGEN_CACHE_DIR", str(tmp_path))
    notice.cache_clear()
    return shutil.copytree(RELEASED, tmp_path / "tuned")


def lookup(text, **dims):
    spec = load(text)
    return tuned.lookup(spec, SM_90A, CARD, Call(spec.with_dims(dims), 132))


def write_own(folder, number, schedule, **dims):
    """A file for the kernel `own`, whose mathematics has the digest `number`."""
    entry = json.loads((RELEASED / GEMM_FILE).read_text()) | {"kernel": "own", "schedule": schedule}
    entry["key"]["mathematics"] = f"{number:x}".ljust(64, "0")
    entry["key"]["dims"] |= dims
    (path := folder / f"{number:032x}.v1.json").write_text(json.dumps(entry))
    return path


def in_a_new_process():
    schedules._by_call.cache_clear()


@pytest.mark.parametrize("name", NAMES)
def test_a_released_file_serves_its_sample_under_any_name(name, caplog):
    text = bwgen.sample(name).read_text()

    assert lookup(text) == lookup(text.replace(f"kernel {name}", "kernel renamed")) == SCHEDULE
    assert bwgen.compile(text, "sm_90a", lookup(text)).plan.schedule.keys().items() >= SCHEDULE.items()
    assert not caplog.messages


def test_a_samples_file_does_not_serve_other_mathematics_of_the_same_name(caplog):
    assert lookup(GEMM.replace("= sum", "= 2 * sum")) is None
    assert not caplog.messages


def test_a_file_serves_only_its_own_target_card_sms_dims_and_layouts():
    spec = load(GEMM)
    others = [
        (SM_100A, CARD, Call(spec.dims, 132)),
        (SM_90A, "NVIDIA H200", Call(spec.dims, 132)),
        (SM_90A, CARD, Call(spec.dims, 114)),
        (SM_90A, CARD, Call(spec.with_dims({"M": 256}), 132)),
        (SM_90A, CARD, Call(spec.dims, 132, {"a": MemoryLayout(0, 128)})),
    ]
    assert [tuned.lookup(spec, *other) for other in others] == [None] * 5


def test_a_users_file_serves_the_kernel_of_its_name_and_tells_any_other_that_fits(folder, caplog):
    path = write_own(folder, 1, {"raster": 7})
    assert lookup(OWN) == {"raster": 7} and lookup(GEMM) == SCHEDULE and not caplog.messages

    assert lookup(OWN.replace("kernel own", "kernel renamed")) is None
    (message,) = caplog.messages
    assert str(path) in message and "`own`" in message


def test_of_two_files_of_one_name_the_later_serves(folder):
    for number, written_at in ((1, 100), (2, 300), (3, 200)):
        os.utime(write_own(folder, number, {"raster": number}), (written_at, written_at))
    assert lookup(OWN) == {"raster": 2}


def test_a_file_from_before_an_edit_to_fp8_cannot_turn_promotion_off(folder):
    write_own(folder, 1, {"raster": 7, "promote_every": 0})
    assert lookup(OWN.replace("a: bf16", "a: e4m3").replace("b: bf16", "b: e4m3")) == {"raster": 7}


def test_a_new_entry_wins_and_leaves_the_old_files_as_they_are(folder):
    spec = load(GEMM)
    path = tuned.store(spec, SM_90A, CARD, Call(spec.dims, 132), {"raster": 9})
    assert lookup(GEMM) == {"raster": 9}

    path.unlink()
    assert lookup(GEMM) == SCHEDULE
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {
        file.name: file.read_bytes() for file in RELEASED.iterdir()
    }


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:-9],
        lambda whole: b"[]",
        lambda whole: whole.replace(b'"raster": 5', b'"raster": {}'),
    ],
)
def test_a_damaged_file_is_named_once_and_hides_no_other(folder, caplog, damage):
    path = folder / GEMM_FILE
    path.write_bytes(damage(path.read_bytes()))

    assert [lookup(GEMM), lookup(GEMM), lookup(bwgen.sample("moe"))] == [None, None, SCHEDULE]
    (message,) = caplog.messages
    assert str(path) in message and "damaged" in message


def test_thousands_of_files_are_read_once_and_then_only_the_one_that_serves(folder, monkeypatch):
    for number in range(1, 2001):
        write_own(folder, number, {"raster": number}, M=number)
    assert lookup(OWN, M=7) == {"raster": 7}
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.name) or read_bytes(path))

    in_a_new_process()
    assert [lookup(OWN, M=9), lookup(OWN, M=5000)] == [{"raster": 9}, None]
    assert read == ["tuned-v1-index.json", f"{9:032x}.v1.json"]

    write_own(folder, 5000, {"raster": 1}, M=5000)
    (folder / f"{9:032x}.v1.json").unlink()
    assert [lookup(OWN, M=9), lookup(OWN, M=5000)] == [None, {"raster": 1}]


@pytest.mark.parametrize("content", ["", "{", "3", "[[1]]", "[3]"])
def test_a_damaged_index_is_made_again(folder, content):
    for number in range(1, 120):
        write_own(folder, number, {"raster": number}, M=number)
    (index := folder.parent / "tuned-v1-index.json").write_text(content)

    assert lookup(OWN, M=7) == {"raster": 7}
    assert len(json.loads(index.read_text())) == 119 + len(NAMES)
