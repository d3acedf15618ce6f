"""Private. The ``trtquant::`` ops, the modules that call them, and the choice of each layer's lowering."""
