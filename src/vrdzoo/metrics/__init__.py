"""Evaluation metrics: Recall@K,k under every protocol, mean average precision, and accuracy."""
