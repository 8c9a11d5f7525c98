"""The CPU backend: C that the system compiler vectorises."""
