"""The search that starts a fit whose loss is not convex."""
