"""The memory-bound family: whatever has no matrix product."""
