"""The logger for progress and warnings. The command line shows its latest message as the current step."""

import logging

progress = logging.getLogger("trtquant.progress")
