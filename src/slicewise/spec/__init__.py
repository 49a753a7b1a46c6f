"""What a run is, with no JAX: config, parameters, axes, FLOPs and hardware."""
