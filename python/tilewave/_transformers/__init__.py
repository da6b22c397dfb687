"""`attn_implementation="tilewave"` for `transformers`, which no module here imports at its top."""
