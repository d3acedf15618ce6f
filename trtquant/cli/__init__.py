"""The ``trtquant`` command. Its commands, flags and JSON output are public, and these modules are private.

The parent process parses and checks the arguments (``arguments``, ``parse_job``, ``job``) and prints the
result (``commands``, ``output``), without importing torch. A child process (``child``, ``worker``, ``tasks``)
loads the model and does the work.
"""
