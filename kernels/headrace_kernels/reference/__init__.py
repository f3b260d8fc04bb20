"""Every kernel in plain PyTorch: slow, short, and the standard for the other forms."""
