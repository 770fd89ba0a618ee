"""The objective, the loop and its saved state."""
