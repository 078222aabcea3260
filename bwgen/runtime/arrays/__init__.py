"""The arrays of any library, checked against a signature and seen as addresses and strides."""
