"""What a graph is: the Pipe, its sources and its stages."""
