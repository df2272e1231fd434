"""What all ops share: checks, and the eager, compiled and reference routes. Internal."""
