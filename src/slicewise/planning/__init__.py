"""Prediction: the time, memory and cost of a run, before it is made."""
