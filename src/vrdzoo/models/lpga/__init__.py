"""LPGA (Zhou, Hu, Zhang and Shen, 2019)."""
