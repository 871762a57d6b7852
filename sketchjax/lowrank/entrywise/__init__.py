"""Factors, and choices of columns, that resist corrupt entries."""
