"""The heads and their shared base."""
