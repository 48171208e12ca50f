"""One call of a torch function, as torch defines it. It is for a frontend that has no ATen graph of its own."""
