"""Row samples, and the scores that they are drawn by."""
