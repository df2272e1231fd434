"""Reports on an installation, and the cases that check it. Internal."""
