"""Hugging Face's models: each family's config and weights, in and out."""
