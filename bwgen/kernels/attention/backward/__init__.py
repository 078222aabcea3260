"""Attention's backward kernel: several sums over a tile of up to two products, which never leaves the chip.

A CTA owns the rows along M and loops along K, as the forward kernel does. So where it computes the gradients
of keys and values, what `Steps` calls queries are its keys, and the other way round.
"""
