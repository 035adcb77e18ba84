"""From a window's figures to its verdict."""
