"""Compiles what `quiree bench` times, and the kit that runs it on another machine."""
