"""Stand-ins for what RETURNN's configs import and use. Only `tflayers.config.running` imports this folder."""
