"""Plumbing: atomic files, seeding, YAML, and other libraries' private names."""
