"""Simulators that run outside Python: executables and servers."""
