from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import pytest

from benchmarks import simulator
from tests.support.sweeps import sweep


@pytest.mark.parametrize("where", sweep(["this process", "fresh processes"], quick=["this process"]))
def test_the_suite_gives_a_time_a_memory_and_two_growths_for_each_target(where, monkeypatch):
    if where == "this process":
        context = SimpleNamespace(Pool=lambda *_, **__: ThreadPool(1))
        monkeypatch.setattr("multiprocessing.get_context", lambda _: context)
    rows = list(simulator.rows(size=32))
    assert [row["unit"] for row in rows] == ["s", "GB", "times as long", "times as long"] * 2
    assert len({row["case"] for row in rows}) == 8
