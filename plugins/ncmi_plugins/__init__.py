"""Built-in plugins: everything that knows a file format or a technique."""
