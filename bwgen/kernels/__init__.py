"""The families of kernel. Each is a plan, a cost, and a short program on the parts of `bwgen.tile`."""
