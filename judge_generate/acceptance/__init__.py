"""Which draft tokens stay."""
