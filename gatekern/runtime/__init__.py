"""What all ops share. It is internal. Start with op.py, which follows a call to its kernel."""
