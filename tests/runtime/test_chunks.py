import bwgen
from bwgen.fuse import chunks
from tests.runtime.chains import SUMMED_TWICE


def test_each_chunk_is_launched_with_its_own_number(machine, monkeypatch):
    monkeypatch.setattr(chunks, "LARGEST", 1024)
    gpu, kernel = machine(), bwgen.build(SUMMED_TWICE)
    assert kernel.check()
    assert len(gpu.launches) == len(kernel.compiled.passes) + len(kernel.compiled.temporaries.chunks.passes)
