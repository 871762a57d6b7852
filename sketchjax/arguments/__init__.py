"""From arguments as users hold them to what solvers take."""
