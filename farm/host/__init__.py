"""This machine's files, cores and processes, which all other packages share."""
