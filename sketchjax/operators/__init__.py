"""Dense and sparse matrices, plain and standardised, behind the operations that solvers use."""
