"""Reading and writing HDF files in RETURNN's layout."""
