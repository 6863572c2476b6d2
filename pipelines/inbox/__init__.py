"""From the files in an inbox to records."""
