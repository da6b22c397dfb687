"""`tilewave bench attention`: one call at a time. docs/bench-attention.md has the method."""
