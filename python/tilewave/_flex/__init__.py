"""FlexAttention under `enable()`. docs/flex.md explains how calls get here."""
