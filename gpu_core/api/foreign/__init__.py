"""What other GPU systems let a pod say besides its resources, and what that means here."""
