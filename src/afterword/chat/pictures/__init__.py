"""Pictures in chats: as values, in messages, and among token ids."""
