"""The layers that architectures are built from.

Weight formats, sharding and devices are settled when a layer is built, so its forward pass has only the mathematics.
"""
