"""Teaches a drafter to write what its target would."""
