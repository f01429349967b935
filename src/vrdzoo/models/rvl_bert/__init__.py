"""RVL-BERT (Chiou, Zimmermann and Feng, 2021)."""
