"""Running a model over a cache that rolls back, on the fastest kernels at hand."""
