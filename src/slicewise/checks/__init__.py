"""`slicewise check`: a config's model, cut small, and the machine, tested before a run."""
