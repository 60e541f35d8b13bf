"""Observation of the files in a directory, and of their renames."""

import os


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def intercept_renames(monkeypatch, callback):
    """Call `callback(source, target)` before each rename."""
    rename = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: callback(*paths) or rename(*paths))
