"""`--expert-load`: reads the experts' loads from a CSV file."""
