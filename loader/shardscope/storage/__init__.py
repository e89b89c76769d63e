"""One attempt to list, read or write, with one file for each store."""
