"""From the graphs of Dynamo and AOTAutograd to a program, and from the program to Python that runs it."""
