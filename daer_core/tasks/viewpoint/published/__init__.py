"""Click-Here CNN and its rejector, as published."""
