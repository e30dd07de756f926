"""The chat layer: renders a conversation as a prompt, and parses the reply as it streams. It knows no HTTP protocol."""
