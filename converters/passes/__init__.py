"""Graph rewrites and checks ahead of conversion."""
