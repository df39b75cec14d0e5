"""What runs a graph: the interpreter, and the libraries that the core's back ends open."""
