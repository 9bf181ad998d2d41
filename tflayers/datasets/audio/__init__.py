"""Audio corpora: decoding, manifests and features."""
