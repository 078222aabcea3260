"""Typed operations with structured control flow, the builder that makes them, and their printing."""
