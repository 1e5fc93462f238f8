"""The studies behind the commands: data in, result records out."""
