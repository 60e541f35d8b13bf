"""Readers of mesh files. Each returns a `ParsedMesh`."""
