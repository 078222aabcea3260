"""Whose scratch and counters a launch gets, and when they go back, against the mock driver."""

import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bwgen
from bwgen.ir.launch import Workspace
from bwgen.runtime.cuda import workspace
from tests.runtime.mock_cupy import Foreign
from tests.runtime.mock_driver import FIRST_CONTEXT
from tests.runtime.samples import SCALED, integers, product

A, B = integers(24, 256), integers(40, 256)


def split():
    return bwgen.build(SCALED, schedule={"split_k": 2})


def arrays(gpu):
    return gpu.cupy.array(A), gpu.cupy.array(B), 1.0


def address_of(part, launch):
    arguments = launch.arguments.items()
    return next(value for each, value in arguments if getattr(each.value, "value", None) == Workspace(part))


def workspace_of(launch):
    return {address_of("counters", launch), address_of("scratch", launch)}


def capture(gpu, work):
    gpu.begin_capture(gpu.cupy.stream)
    work()
    return gpu.end_capture(gpu.cupy.stream)


def test_scratch_comes_from_the_arrays_library_and_goes_back_at_once(machine):
    gpu = machine()
    kernel, given = split(), arrays(gpu)
    for _ in range(2):
        assert_array_equal(kernel(*given).memory, product(A, B))

    ((block,),) = gpu.cupy.idle.values()
    assert {address_of("scratch", launch) for launch in gpu.launches} == {block.ctypes.data}
    assert gpu.calls.count("cuMemAlloc") == gpu.calls.count("cuMemsetD8Async") == 1  # the counters


def test_arrays_without_an_allocator_borrow_from_the_driver(machine):
    gpu = machine()
    stream = gpu.stream()
    a, b, d = (Foreign(gpu, host, stream) for host in (A, B, np.zeros((24, 40), np.float32)))
    launch = split().bind(a, b, 1.0, d=d)

    for result in launch().memory, launch().memory, split()(A, B, 1.0):
        assert_array_equal(result, product(A, B))
    assert gpu.calls.count("cuMemAllocFromPoolAsync") == gpu.calls.count("cuMemFreeAsync") == 3


def test_bound_launches_without_an_allocator_share_lasting_scratch_on_the_legacy_stream(machine):
    gpu = machine()
    a, b, d = (Foreign(gpu, host) for host in (A, B, np.zeros((24, 40), np.float32)))
    for alpha in (1, 2):
        launch = split().bind(a, b, alpha, d=d)
        launch(), d.memory.fill(0), launch()
        assert_array_equal(d.memory, alpha * product(A, B))
        del launch
    assert (
        len({address_of("scratch", each) for each in gpu.launches}) == 1 and "cuMemFreeAsync" not in gpu.calls
    )


def test_a_launch_that_fails_gives_its_scratch_back(machine):
    gpu = machine()
    gpu.refusals["cuLaunchKernelEx"] = 1
    with pytest.raises(bwgen.DeviceError):
        split()(A, B, 1.0)
    assert gpu.calls.count("cuMemAllocFromPoolAsync") == gpu.calls.count("cuMemFreeAsync") == 1


def test_streams_never_share_a_workspace_even_under_one_handle(machine):
    gpu = machine(executes=False)
    kernel, given = split(), arrays(gpu)
    gpu.cupy.stream = side = gpu.stream()
    launch, spaces = kernel.bind(*given), []

    for choose in (lambda: 0, lambda: side, lambda: gpu.stream(side)):
        gpu.cupy.stream = choose()
        kernel(*given), launch(), launch()
        spaces.append(set.union(*map(workspace_of, gpu.launches[-3:])))

    assert len(set.union(*spaces)) == sum(map(len, spaces))


def test_a_cupy_stream_that_has_borrowed_lives_until_it_is_idle(machine):
    gpu = machine(executes=False)
    kernel, given = split(), arrays(gpu)

    def launch_on_a_new_stream():
        gpu.cupy.stream = gpu.stream()
        kernel(*given)
        return weakref.ref(gpu.cupy.cuda.get_current_stream(0))

    busy = launch_on_a_new_stream()
    busy().done = False
    idle, _ = launch_on_a_new_stream(), launch_on_a_new_stream()
    assert busy() and not idle()
    busy().done = True
    launch_on_a_new_stream()
    assert not busy()


def test_threads_that_share_a_bound_launch_each_get_the_workspace_of_their_stream(machine):
    gpu = machine(executes=False)
    launch, streams = split().bind(*arrays(gpu)), [0, gpu.stream(), gpu.stream()]

    def repeat(stream):
        gpu.cupy.stream = stream
        for _ in range(30):
            launch()

    threads = [threading.Thread(target=repeat, args=(stream,)) for stream in streams]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    uses = {(each.stream, address) for each in gpu.launches for address in workspace_of(each)}
    assert len(gpu.launches) == 90 and len(uses) == len({address for _, address in uses}) == 6


def test_streams_past_the_limit_keep_nothing_and_zero_what_they_borrow(machine, monkeypatch):
    monkeypatch.setattr(workspace, "STREAM_COUNTER_BYTES", 8 << 10)
    gpu = machine()
    kernel, given = split(), arrays(gpu)

    for gpu.cupy.stream in (*(gpu.stream() for _ in range(4)), 0):
        assert_array_equal(kernel(*given).memory, product(A, B))
    assert gpu.calls.count("cuMemAlloc") == 3 and not gpu.cupy.lent  # two streams', and the legacy stream's


def test_counters_that_grow_leave_the_old_ones_to_queued_launches(machine):
    gpu = machine(sms=132, executes=False)
    kernel = bwgen.build(SCALED, schedule={"split_k": 2, "tile": (64, 32, 64)})
    for rows in (24, 1024):
        kernel(gpu.cupy.array(integers(rows, 256)), gpu.cupy.array(integers(rows, 256)), 1.0)

    old, new = (address_of("counters", launch) for launch in gpu.launches)
    assert old != new and {old, new} <= set(gpu.memory)


def test_bound_launches_hold_one_scratch_between_them_while_they_live(machine):
    gpu = machine(executes=False)
    gpu.thread.contexts.append(FIRST_CONTEXT)
    kernel, given = split(), arrays(gpu)
    first, second = kernel.bind(*given), kernel.bind(*given)
    first(), second(), gpu.calls.clear()

    first()
    assert gpu.calls == ["cuLaunchKernelEx"]
    del first
    assert {address_of("scratch", launch) for launch in gpu.launches} == set(gpu.cupy.lent)
    del second
    assert not gpu.cupy.lent


def test_a_bound_launch_holds_scratch_on_a_few_streams_at_most(machine):
    gpu = machine(executes=False)
    launch = split().bind(*arrays(gpu))
    for gpu.cupy.stream in [gpu.stream() for _ in range(20)]:
        launch()
    assert len(gpu.cupy.lent) == 4


def test_a_captured_call_is_one_node_with_a_workspace_of_its_own(machine):
    gpu = machine()
    kernel, (a, b, _), results = split(), arrays(gpu), []
    gpu.cupy.stream = gpu.stream()
    graph = capture(gpu, lambda: results.append(kernel(a, b, 1.0)))  # with nothing compiled or loaded yet
    kernel(a, b, 1.0)

    for seed in (1, 2):
        a.memory[...] = integers(*a.shape, seed=seed)
        gpu.replay(graph)
        assert_array_equal(results[0].memory, product(a.memory, B))
    assert len(graph.nodes) == 1
    assert workspace_of(graph.nodes[0]).isdisjoint(workspace_of(gpu.launches[-1]))


def test_a_graph_keeps_its_workspace_until_it_is_destroyed(machine):
    gpu = machine(executes=False)
    gpu.cupy.stream = gpu.stream()
    launch = split().bind(*arrays(gpu))
    first, second = (capture(gpu, lambda: (launch(), launch())) for _ in range(2))
    launch(), launch()
    spaces = [workspace_of(each) for each in (*first.nodes, *second.nodes, gpu.launches[-1])]
    assert spaces[0] == spaces[1] and len(set.union(*spaces)) == 6 and set.union(*spaces) <= set(gpu.memory)

    gpu.destroy(first)
    launch(), launch()
    assert [address_of("scratch", graph.nodes[0]) in gpu.memory for graph in (first, second)] == [False, True]
    third = capture(gpu, launch)
    assert address_of("counters", third.nodes[0]) == address_of("counters", first.nodes[0])


def test_a_graph_keeps_the_scratch_that_a_larger_launch_outgrows(machine):
    gpu = machine(sms=132, executes=False)
    kernel, sizes = split(), [gpu.cupy.array(integers(rows, 256)) for rows in (24, 1024)]
    gpu.cupy.stream = gpu.stream()
    graph = capture(gpu, lambda: [kernel(a, a, 1.0) for a in sizes])

    scratch = {address_of("scratch", node) for node in graph.nodes}
    assert len(scratch) == 2 and scratch <= set(gpu.memory)
    gpu.destroy(graph)
    kernel(sizes[0], sizes[0], 1.0)
    assert gpu.calls.count("cuMemFreeAsync") == 2
