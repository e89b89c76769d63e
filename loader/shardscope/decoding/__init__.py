"""Stored bytes to values, such as images and arrays, and back."""
