"""Everything that writes to the API, one job to a module."""
