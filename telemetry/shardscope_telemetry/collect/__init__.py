"""In the rank: the receiver and the totals."""
