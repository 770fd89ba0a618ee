"""Deriving the settings that the user left unset from the dataset and the hardware."""
