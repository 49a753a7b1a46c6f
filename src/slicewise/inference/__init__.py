"""Using a model: evaluation and sampling."""
