"""NVIDIA's side of a launch: NVRTC, the driver, and memory for partial results."""
