"""What a process and its rank share: the records, their buffer and the socket between them."""
