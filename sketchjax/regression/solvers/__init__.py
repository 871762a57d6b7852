"""One file for each method that minimises a `RegressionProblem`."""
