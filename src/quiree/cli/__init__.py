"""The `quiree` command."""
