"""From prompts to a fitted judge."""
