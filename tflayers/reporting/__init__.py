"""Progress, logs and the HTML report."""
