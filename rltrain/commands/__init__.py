"""One module for each command. Each has `main(arguments)`, and its docstring is its help."""
