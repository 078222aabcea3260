from contextlib import nullcontext

import pytest

from bwgen.cli import main
from bwgen.isa.targets import SM_90A


class PaperCard:
    """Its tensors are in host memory, so kernels are simulated. A call costs what it adds to `clock`."""

    name, sms, target, device, l2_bytes = "Paper", 4, SM_90A, "cpu", 1000

    plain_errors = nullcontext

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


@pytest.fixture
def on_paper(card, monkeypatch):
    monkeypatch.setattr("bwgen.measure.card.Card", lambda wanted: card)


@pytest.fixture
def plain_peer(monkeypatch):
    """torch's plain attention stands in for cuDNN's."""
    from torch.nn.attention import SDPBackend

    monkeypatch.setattr("bwgen.measure.attention.BACKEND", SDPBackend.MATH)


@pytest.fixture
def command(capsys):
    """Runs `bwgen`, and gives its exit status and all that it printed."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, "".join(capsys.readouterr())

    return run
