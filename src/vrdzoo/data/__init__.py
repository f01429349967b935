"""Dataset readers, data validation and the DataModule that they share."""
