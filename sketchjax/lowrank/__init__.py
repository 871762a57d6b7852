"""Low-rank approximation in the Frobenius norm, robust to rows, and robust to entries."""
