"""Text to tokens, and tokens to text that ends at a stop string."""
