"""Messages, templates and turns, to token ids and back. It needs no model."""
