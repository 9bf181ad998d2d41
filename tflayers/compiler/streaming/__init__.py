"""Which networks can stream, and with what look-ahead."""
