"""What is kept on disk: the cache, and `.snell` files."""
