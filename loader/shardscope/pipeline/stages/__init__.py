"""The stages that a dataset can be given, and the code that runs them."""
