"""What the commands and the console both show, worked out once."""
