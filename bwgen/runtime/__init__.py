"""From a compiled kernel to its results: NVRTC and the cache, tensors in and out, and the launch."""
