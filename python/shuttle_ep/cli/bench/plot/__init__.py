"""`shuttle-ep bench --plot`. Only `chart` needs matplotlib."""
