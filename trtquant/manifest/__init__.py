"""Private. What is saved with an engine: engine.json, the call signature and the report."""
