"""`sandcell serve`: sandboxes for other programs, through several fronts on one session manager."""
