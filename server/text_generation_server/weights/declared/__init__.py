"""Parses a quantisation config into a scheme for each layer, for the few things that tensors do not show."""
