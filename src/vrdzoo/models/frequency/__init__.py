"""The baseline that counts."""
