"""What each op means: composites, derivatives, batching, sharding and formulas, and the eager shortcut."""
