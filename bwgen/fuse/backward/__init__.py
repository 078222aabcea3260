"""Several sums over one tile of up to two products, as in attention's backward pass."""
