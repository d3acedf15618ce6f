"""Private. What every other folder uses: errors, options, the target and file handling."""
