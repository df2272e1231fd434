"""Fields, where their rows lie, and the lookup."""
