"""A sweep runs in part by default, and whole under `-m exhaustive`."""

import re
from collections import Counter, defaultdict

import pytest


def sweep(values, quick):
    """Parameters, of which only the `quick` ones run by default."""
    return [
        value if value in quick else pytest.param(value, marks=pytest.mark.exhaustive) for value in values
    ]


def values_of(item):
    """One for each `parametrize`."""
    for mark in item.iter_markers("parametrize"):
        names = re.findall(r"\w+", str(mark.args[0]))
        yield repr([(name, item.callspec.params[name]) for name in names])


def thin_out(items):
    """Of a test marked `each_value`, enough cases run by default for each machine to see every value."""
    groups = defaultdict(dict)
    for item in items:
        if item.get_closest_marker("each_value") and not item.get_closest_marker("gpu"):
            groups[item.function, item.callspec.params.get("machine")][item] = set(values_of(item))
    for cases in groups.values():
        runs = Counter()
        while any(value not in runs for values in cases.values() for value in values):
            least_run = min(cases, key=lambda item: sorted(runs[value] for value in cases[item]))
            runs.update(cases.pop(least_run))
        for item in cases:
            item.add_marker(pytest.mark.exhaustive)
