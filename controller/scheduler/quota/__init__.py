"""What each team uses, whether it may have more, and whether that would be borrowed."""
