"""Subspaces that resist outlying rows."""
