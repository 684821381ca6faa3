"""`shuttle-ep report`: doctor, check and the main benchmarks, as one page."""
