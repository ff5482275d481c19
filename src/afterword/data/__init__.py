"""Read files, folders and Hub data sets as tables of prompts, chats and samples. Internal."""
