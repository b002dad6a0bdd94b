"""Structured output: grammar masks for the sampler, computed by llguidance."""
