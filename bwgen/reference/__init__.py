"""The float64 value of a spec, how far a right kernel may be from it, and inputs to try it on."""
