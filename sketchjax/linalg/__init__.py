"""Whitening and rank, factorisations, conjugate gradients and quantiles."""
