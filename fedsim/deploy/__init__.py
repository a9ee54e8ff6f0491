"""Running an experiment across machines, on Flower's SuperLink and SuperNodes."""
