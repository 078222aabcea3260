"""Attention's gradients at sizes that only a GPU has time for, beside autograd on plain torch."""

import pytest

import bwgen
from tests.kernels import test_attention_on_gpu as forward
from tests.support.exact import sample

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

_FLOOR = 2**-7  # of the largest element, since plain torch may be lucky with a gradient of few elements


class Step:
    """A sample's forward pass on its example inputs, and a gradient for its first output."""

    def __init__(self, name, schedule=None, **dims):
        self.given = forward.examples(name, **dims)[1]
        self.output = "y" if name == "chain" else "o"
        first, second = bwgen.grad(sample(name), of=[self.output], dims=dims)
        self.forward, self.backward = bwgen.build(first), bwgen.build(second, schedule=schedule)
        torch.manual_seed(0)
        self.seed = torch.randn_like(_called(self.forward, self.given)[self.output])

    def gradients(self):
        values = self.given | _called(self.forward, self.given) | {f"grad_{self.output}": self.seed}
        return {name.removeprefix("grad_"): x for name, x in _called(self.backward, values).items()}

    def assert_as_close_as_torch(self, plain):
        ours = self.gradients()

        def by_autograd(widened):
            leaves = {name: widened(self.given[name]).detach().requires_grad_() for name in ours}
            return torch.autograd.grad(plain(**self.given | leaves), [*leaves.values()], widened(self.seed))

        for name, exact, theirs in zip(
            ours, by_autograd(torch.Tensor.double), by_autograd(torch.clone), strict=True
        ):
            allowed = 2 * (theirs - exact).abs().max() + _FLOOR * exact.abs().max()
            assert (ours[name] - exact).abs().max() <= allowed, name


def _called(kernel, values):
    names = {role: [x.name for x in kernel.spec.tensors if x.role == role] for role in ("in", "out")}
    results = kernel(**{name: values[name] for name in names["in"]})
    return dict(zip(names["out"], results if names["out"][1:] else [results], strict=True))


@pytest.mark.parametrize(
    ("name", "dims"),
    [
        ("attention", {"B": 1, "S": 1000, "T": 1500}),
        ("attention", {"B": 1, "S": 2100, "T": 2500}),
        ("attention", {"B": 8, "H": 16, "G": 4, "S": 900, "T": 900, "D": 64}),
        ("attention", {"B": 1, "S": 700, "T": 700, "D": 256}),
        ("block_sparse", {"S": 1536}),
        ("chain", {"M": 1000, "I": 2100}),
        ("varlen", {"B": 6, "S": 1500, "T": 2500}),
        ("window_sinks", {"S": 1200}),
    ],
    ids=str,
)
def test_a_samples_gradients_are_as_close_as_plain_torchs(name, dims):
    Step(name, **dims).assert_as_close_as_torch(getattr(forward, name))


def test_in_a_fixed_order_the_bits_repeat():
    step = Step("window_sinks", {"deterministic": 1}, S=3000)
    first = step.gradients()
    for _ in range(5):
        assert all(torch.equal(gradient, first[name]) for name, gradient in step.gradients().items())


def test_a_page_may_lie_past_two_to_the_31_elements():
    step = Step("latent", B=1, T=128, Pages=2)
    step.given["table"][:], step.given["length"][:] = torch.tensor([1, 0]), 100
    near, cache = step.gradients(), step.given["cache"].new_empty(58_256, 64, 576)
    cache[-2:] = step.given["cache"]
    step.given |= {"cache": cache, "table": step.given["table"] + 58_254}
    far = step.gradients()
    assert near["cache"].any() and not far["cache"][:-2].any()
    torch.testing.assert_close((far["q"], far["cache"][-2:]), (near["q"], near["cache"]))
