"""What each device and library does when it rounds: each fact once, with its source."""
