import multiprocessing

from bwgen.measure.children import in_children
from tests.measure.jobs import act


def test_a_crash_a_hang_and_an_exception_are_results_and_the_other_jobs_go_on():
    results = dict(in_children(act, ["hang", "crash", "raise", "a", "b"], seconds=1, at_once=2))
    assert [results[job].kind for job in ("hang", "crash", "raise")] == ["hang", "crash", "error"]
    assert "Killed" in results["crash"].text
    assert "in act" in results["raise"].detail
    assert len({results["a"], results["b"]}) == 2
    assert not multiprocessing.active_children()


def test_a_child_is_reused_until_a_job_fails():
    results = dict(in_children(act, ["a", "b", "raise", "c"], seconds=30, reuse=True))
    assert results["a"] == results["b"] != results["c"]


def test_no_child_outlives_a_caller_that_stops_early():
    results = in_children(act, ["hang", "a"], seconds=60, at_once=2)
    assert next(results)[0] == "a"
    results.close()
    assert not multiprocessing.active_children()
