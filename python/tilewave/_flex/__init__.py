"""FlexAttention under `enable()`. docs/architecture.md explains how calls get here."""
