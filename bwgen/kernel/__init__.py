"""The steps of a kernel, written against the builder: load, transform, multiply, promote, epilogue."""
