"""Times a model's decoding, for `kogtune bench` and the tuner."""
