"""`tilewave bench train`: whole training steps, on stock PyTorch, its usual stacks and tilewave."""
