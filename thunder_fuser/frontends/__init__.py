"""The ways in. Each translates its framework's form of a function to a program, and the result back."""
