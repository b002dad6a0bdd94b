"""Loading the weights of a GGUF file."""
