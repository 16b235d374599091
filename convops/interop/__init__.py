"""What torch's tools and other libraries need of our layers and ops, and what `convert` knows of theirs."""
