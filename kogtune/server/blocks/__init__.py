"""What the Responses and Messages protocols share. Both make a chat, and a reply, out of a list of typed blocks."""
