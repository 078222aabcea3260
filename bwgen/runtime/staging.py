"""Copies between the host and a GPU that keep a view's strides and alignment, and so its kernel."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from bwgen.ir.launch import Address
from bwgen.runtime.arrays.views import ALIGNMENT, View, aligned_bytes
from bwgen.runtime.cuda.driver import LEGACY_STREAM, Gpu, api, call, gpus


@contextmanager
def on_gpu(
    gpu: Gpu, views: Mapping[Address, View], written: Collection[Address]
) -> Iterator[dict[Address, View]]:
    """Host arrays as they would lie on the GPU, for a launch on the legacy stream."""
    with gpu.current(), ExitStack() as allocations:
        staged = dict(views)
        for address, view in views.items():
            if view.size:
                span = view.span()
                memory = int(call("cuMemAlloc", span.size + ALIGNMENT))
                allocations.callback(api().cuMemFree, memory)
                start = memory + span.address % ALIGNMENT
                staged[address] = replace(view, address=start - view.reach[0], gpu=gpu.ordinal)
                _upload(view, staged[address])
        yield staged
        gpu.synchronize(LEGACY_STREAM)
        for address in written:
            views[address].array()[...] = download(staged[address]).array()


@contextmanager
def on_host(views: Mapping[Address, View], written: Collection[Address]) -> Iterator[dict[Address, View]]:
    """Arrays as they would lie in host memory. Those on a GPU must be complete."""
    staged = {address: download(view) for address, view in views.items()}
    yield staged
    for address in written:
        view = views[address]
        if view.gpu is not None and view.size:
            fresh = download(view)  # its gaps may hold another output
            fresh.array()[...] = staged[address].array()
            _upload(fresh, view)


def download(view: View) -> View:
    if view.gpu is None or not view.size:
        return view
    span = view.span()
    memory = aligned_bytes(span.size, span.address)
    with gpus()[view.gpu].current():
        call("cuMemcpyDtoHAsync", memory.ctypes.data, span.address, span.size, LEGACY_STREAM)
        call("cuStreamSynchronize", LEGACY_STREAM)
    return replace(view, address=memory.ctypes.data - view.reach[0], gpu=None, owner=memory)


def _upload(source: View, destination: View) -> None:
    assert destination.gpu is not None
    span = source.span()
    with gpus()[destination.gpu].current():
        call("cuMemcpyHtoDAsync", destination.span().address, span.address, span.size, LEGACY_STREAM)
        call("cuStreamSynchronize", LEGACY_STREAM)
