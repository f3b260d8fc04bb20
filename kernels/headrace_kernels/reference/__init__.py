"""Every kernel in plain PyTorch. They are slow and short, and are the standard for the other backends."""
