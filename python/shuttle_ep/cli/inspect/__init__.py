"""`shuttle-ep inspect`: what the dumps of a group say when they are laid side by side."""
