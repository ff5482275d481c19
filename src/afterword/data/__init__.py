"""From files to rows. Internal."""
