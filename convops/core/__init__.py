"""What every other folder is written in: problems, schemas, geometry, layouts, activations and settings."""
