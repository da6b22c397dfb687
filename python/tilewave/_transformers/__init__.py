"""The routes from `transformers` to the kernels. No module here imports it at its top."""
