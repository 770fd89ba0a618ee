"""`report.html`: a model's errors, and what to do about them."""
