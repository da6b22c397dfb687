"""`tilewave.fuse`. docs/fuse-design.md explains how its parts fit together."""
