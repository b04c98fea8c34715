"""The `judge-generate` command."""
