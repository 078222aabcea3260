"""The one place where an error becomes text."""

from bwgen.errors import Error


def render(error: Error) -> str:
    return error.message
