"""Grammars, enforced by llguidance in processes of their own.

A call into llguidance cannot be interrupted, and some grammars make one take minutes, gigabytes or the whole stack.
So each request's grammar lives in a worker process with limits on time and memory. Nothing here imports torch.
"""
