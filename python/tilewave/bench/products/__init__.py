"""`tilewave bench overlap`, and the products that it and `tilewave bench gemm` time."""
