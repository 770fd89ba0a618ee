"""Devices, process groups, files and errors."""
