"""The two backends. Each is imported when it is first used."""
