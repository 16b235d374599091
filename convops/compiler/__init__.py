"""What `torch.compile` does with convolutions."""
