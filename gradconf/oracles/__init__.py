"""What a derivative should be, with its error."""
