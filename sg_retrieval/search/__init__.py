"""Searching a folder of photos: building its index, and ranking it for a graph."""
