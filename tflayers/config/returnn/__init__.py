"""Stand-ins for what RETURNN's configs import and use. Only `tflayers.config.script` imports this folder."""
