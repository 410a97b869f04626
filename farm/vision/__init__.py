"""Photos in; labels, masks and boxes out."""
