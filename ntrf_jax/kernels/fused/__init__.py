"""The kernels of stax networks, in a few fused passes over the pairs of positions."""
