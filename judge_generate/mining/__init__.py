"""Labels that say which mismatches matter."""
