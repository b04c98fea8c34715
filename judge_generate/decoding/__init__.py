"""The draft-and-verify loop, and its way into `generate`."""
