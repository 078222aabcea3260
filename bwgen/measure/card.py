"""A GPU as a stopwatch. torch supplies the graphs and the events, since the peers are torch's too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from bwgen.errors import DeviceError
from bwgen.isa.targets import Target
from bwgen.runtime.cuda.driver import find_gpu, target_on

Work = Callable[[], object]


class Card:
    def __init__(self, wanted: Target | None = None) -> None:
        self._gpu = gpu = find_gpu(wanted)
        self.name, self.sms, self.target = gpu.name, gpu.sms, target_on(gpu, wanted)
        self.device = f"cuda:{gpu.ordinal}"
        self._cuda = usable_torch().cuda
        self._cuda.set_device(gpu.ordinal)
        self.l2_bytes: int = self._cuda.get_device_properties(gpu.ordinal).L2_cache_size

    def synchronize(self) -> None:
        """Raises if a kernel has faulted, after which the process has lost the GPU."""
        self._cuda.synchronize()

    @contextmanager
    def plain_errors(self) -> Iterator[None]:
        """Turns torch's reports of a full GPU and of a faulted kernel into bwgen's."""
        try:
            yield
        except self._cuda.OutOfMemoryError:
            raise DeviceError(f"these sizes need more memory than {self._gpu} has", code="memory") from None
        except RuntimeError:
            self._gpu.synchronize(0)
            raise

    def capture(self, calls: Sequence[Work], times: int) -> list[Work]:
        """For each, a graph that does it `times` times. They share memory, and must not run at once."""
        cuda, replays = self._cuda, []
        stream, pool = cuda.Stream(), cuda.graph_pool_handle()
        cuda.synchronize()
        for call in calls:
            with cuda.stream(stream):
                call()  # cuBLAS makes a stream's workspace on first use
            graph = cuda.CUDAGraph()
            with cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                for _ in range(times):
                    call()
            replays.append(graph.replay)
        return replays

    def seconds(self, replays: Sequence[Work]) -> list[float]:
        """The GPU's time for each. All are queued at once, so it never waits for the host."""
        marks = [self._cuda.Event(enable_timing=True) for _ in range(len(replays) + 1)]
        marks[0].record()
        for replay, mark in zip(replays, marks[1:], strict=True):
            replay()
            mark.record()
        self.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(marks)]


def usable_torch() -> Any:
    fix = "install a build of torch for CUDA: `pip install 'bwgen[torch]'`"
    try:
        import torch
    except ImportError:
        raise DeviceError("timing needs torch, which is not installed", code="no-torch", fix=fix) from None
    if not torch.cuda.is_available():
        raise DeviceError(f"torch {torch.__version__} cannot use the GPU", code="no-torch", fix=fix)
    return torch
