"""Private. ``trtquant.check``, which compares an engine or its simulated network with the source model.

``check.py`` is the entry point. ``samples.py`` makes the inputs, ``reference.py`` runs the source model, and
``comparison.py`` compares the outputs, with limits from ``noise.py``. ``layers.py`` compares each layer,
and ``block_checks.py`` each block. ``subject.py`` is the side that is checked: a whole model, or its blocks.
"""
