"""The heavy operations, each as a fast path beside a plain reference."""
