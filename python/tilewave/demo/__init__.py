"""`tilewave demo`: one Llama trained twice, stock and with tilewave's fused step."""
