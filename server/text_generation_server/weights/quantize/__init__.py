"""Quantisers, which turn 16- or 32-bit weights into a compressed layout."""
