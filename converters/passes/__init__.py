"""Graph rewrites that run ahead of conversion."""
