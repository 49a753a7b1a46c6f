"""From a command's keys to what will train: with its base, its earlier steps and its data."""
