"""Builds, loads and runs a folder in vLLM's own code, on a CPU. It never imports qat.

vLLM reads the config, picks each layer's scheme, fuses, loads and merges scales. Only its GPU
kernels are replaced, by plain torch. These are vLLM's internals, so its version is pinned.
"""
