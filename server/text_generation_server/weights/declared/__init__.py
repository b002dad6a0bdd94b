"""What a checkpoint's config says of its quantisation, for the few things that tensors cannot tell."""
