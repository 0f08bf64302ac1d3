"""All the leader's writes to the API, one job to a module."""
