"""What serves every device: the ATen route, problems too large for it, and degenerate ones."""
