"""Plain data types and NumPy box operations. Nothing here imports torch."""
