"""`tilewave run` and `tilewave doctor`, and what all the commands share."""
