"""`shuttle-ep bench --model`: a whole layer against its experts alone."""
