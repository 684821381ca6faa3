"""`shuttle-ep bench`: the time of each operation, against its floor."""
