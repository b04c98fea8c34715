"""The judge: its head, its config and its files."""
