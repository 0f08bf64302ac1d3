"""The sandbox's own error."""


class SandboxError(Exception):
    """Something the user can act on; the command line prints it without a traceback."""
