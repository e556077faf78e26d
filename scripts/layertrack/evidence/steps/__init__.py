"""Steps and their stages."""
