"""Checks for your own parts and networks. Each raises an ``AssertionError`` that names the property that fails."""
