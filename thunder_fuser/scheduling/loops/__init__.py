"""From a graph to loops: what is stored, each value as a term over loop axes, and how vectors cover those axes."""
