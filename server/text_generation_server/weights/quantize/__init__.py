"""Quantisers: from 16- or 32-bit weights to a compressed layout."""
