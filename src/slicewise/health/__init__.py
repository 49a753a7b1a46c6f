"""Keeping a run going, and right: signals, hangs, bad numbers, bad chips and slow hosts."""
