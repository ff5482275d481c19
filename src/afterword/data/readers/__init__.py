"""Read files and folders as rows."""
