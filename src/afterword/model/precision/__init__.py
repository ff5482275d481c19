"""Hold weights that do not train in fewer bits."""
