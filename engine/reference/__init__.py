"""The model in plain torch: every backend's prefill, and the measure of accuracy."""
