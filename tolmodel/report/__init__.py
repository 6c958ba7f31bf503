"""Results, and their text, Markdown and pictures."""
