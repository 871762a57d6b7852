"""Matrix access, preconditioners, selection and the implicit derivative rule."""
