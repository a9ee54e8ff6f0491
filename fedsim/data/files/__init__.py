"""NumPy's files, images and LEAF's JSON. `layouts` tells which a path holds."""
