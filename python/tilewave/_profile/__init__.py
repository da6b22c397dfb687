"""Where the time of a step goes, by PyTorch's profiler. The meter and `bench train` share it."""
