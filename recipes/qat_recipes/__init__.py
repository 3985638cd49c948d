"""Training recipes and the `qat` command."""
