"""The settings of a config, as typed fields."""
