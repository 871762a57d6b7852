"""The best approximation in the Frobenius norm."""
