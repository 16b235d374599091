"""From a call of a primitive to a launch: its plan, the choice of a family, and running it."""
