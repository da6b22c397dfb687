"""`tilewave bench train`: whole training steps, on PyTorch's attention backends and on tilewave."""
