"""The LightningModule base of every head, its callbacks, and warm starts."""
