"""The command line: its flags, commands and help. Internal."""
