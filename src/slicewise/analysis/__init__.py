"""Measurement: scaling efficiency and cost to train, from runs, MLPerf results and tables."""
