"""A package, so that the folders `deep_ep` and `kernels` in it shadow no installed module."""
