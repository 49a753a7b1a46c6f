"""MaxText's command lines and checkpoints, in our terms. See docs/maxtext.md."""
