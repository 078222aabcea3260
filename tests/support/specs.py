import re
from functools import cache
from pathlib import Path

from bwgen.lang import load

FOLDER = Path(__file__).parents[2] / "samples"
SAMPLES = sorted(path.stem for path in FOLDER.glob("*.bwk"))


@cache
def sample(name):
    return load(FOLDER / f"{name}.bwk")


def kernel(statements):
    """A spec with the operands `a` and `b`, and `c` of the shape of their product, which `P` stands for."""
    body = re.sub(r"\bP\b", "sum(k, a[m, k] * b[n, k])", statements)
    tensors = "in a: bf16[M, K]; in b: bf16[N, K]; in c: f32[M, N]"
    return f"kernel test {{\n  dim M = 5, N = 6, K = 12\n  {tensors}\n  {body}\n}}\n"
