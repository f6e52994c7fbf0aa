"""Circuit discovery: the graph of edges, runs with some of them ablated, and the searches."""
