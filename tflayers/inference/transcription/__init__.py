"""From audio of any length to words with times, for `tflayers transcribe` and `model.transcribe`."""
