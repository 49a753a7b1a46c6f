"""The decoder and its blocks."""
