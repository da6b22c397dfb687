"""`tilewave bench gemm` and `tilewave bench overlap`."""
