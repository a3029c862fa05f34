"""What joins the other packages: a typed function for each command."""
