import pytest

from bwgen.isa.targets import SM_90A


class PaperCard:
    """Its tensors are in host memory, so kernels are simulated. A call costs what it adds to `clock`."""

    name, sms, target, device, l2_bytes = "Paper", 4, SM_90A, "cpu", 1000

    def __init__(self):
        self.clock, self.slowdown, self.captured = 0.0, 1.0, []

    def synchronize(self):
        pass

    def capture(self, calls, times):
        self.captured.append((len(calls), times))
        return [self._graph(call, times) for call in calls]

    def _graph(self, call, times):
        self.clock = 0.0
        call()
        cost = (self.clock or 1e-3) * times
        return lambda: cost

    def seconds(self, replays):
        return [replay() * self.slowdown**turn for turn, replay in enumerate(replays)]


@pytest.fixture
def card():
    return PaperCard()
