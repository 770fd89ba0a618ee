"""The outputs of `predict`, and the progress from which it resumes. Nothing here imports torch."""
