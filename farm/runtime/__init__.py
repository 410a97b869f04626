"""The C that runs a library, and the Python that calls it."""
