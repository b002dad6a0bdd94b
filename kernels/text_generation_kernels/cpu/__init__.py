"""The cpu back end, over the Rust kernels in kernels/cpu."""
