"""Who waits, who goes next, and whom a change could help."""
