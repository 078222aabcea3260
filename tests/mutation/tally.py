"""Run every mutant, and print the tables of docs/evidence.md: python -m tests.mutation.tally [KERNEL ...]"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from rich.console import Console
from rich.progress import track

from tests.mutation.mutants import KINDS
from tests.mutation.subjects import SUBJECTS

COLUMNS = ["fault", "note", "wrong result", "harmless", "unexplained"]


def judged(name):
    return [(mutant.kind, *SUBJECTS[name].verdict(mutant)) for mutant in SUBJECTS[name].mutants]


def print_table(heading, rows):
    print()
    for row in (heading, ["---"] * len(heading), *rows):
        print("|", " | ".join(map(str, row)), "|")


def main(names):
    with ProcessPoolExecutor() as pool:
        results = track(pool.map(judged, names), "Mutating", len(names), console=Console(stderr=True))
        rows = [row for result in results for row in result]
    counts = {kind: Counter(column for other, column, _ in rows if other == kind) for kind in KINDS}
    counts["all"] = sum(counts.values(), Counter())
    print(f"{len(names)} kernels")
    print_table(
        ["Mutation", "Mutants", *map(str.capitalize, COLUMNS)],
        [[kind, count.total(), *(count[column] for column in COLUMNS)] for kind, count in counts.items()],
    )
    print_table(["Survivor", "Mutants"], Counter(remark for *_, remark in rows if remark).most_common())
    return counts["all"]["unexplained"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(SUBJECTS)))
