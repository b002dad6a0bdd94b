"""Sampling: from logits to tokens, on the host or on the device."""
