from benchmarks import simulator


def test_the_suite_gives_a_time_a_memory_and_two_growths_for_each_target():
    rows = list(simulator.rows(size=32))
    assert [row["unit"] for row in rows] == ["s", "GB", "times as long", "times as long"] * 2
    assert len({row["case"] for row in rows}) == 8
